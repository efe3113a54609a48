"""SGLang's longest prefix match."""

from itertools import islice
from typing import Annotated

from pydantic import Field

from testbed.policy.context import Search
from testbed.policy.request import NEVER, Request
from testbed.policy.schedulers.fcfs import FirstComeFirstServed
from testbed.policy.view import SchedulerView


class LongestPrefix(FirstComeFirstServed):
    """Of the first `window` requests in the queue, the one with the most cached tokens is admitted first.

    They are ranked at most once a step, and only after the queue has changed.
    """

    def __init__(self, window: Annotated[int, Field(ge=1, le=1_000_000), Search(8, 1024, log=True)] = 128) -> None:
        super().__init__()
        self._window = window
        # The best is last.
        self._ranked: list[Request] = []
        self._last_asked_step = 0
        # The step from which the ranking must be made afresh.
        self._stale_from_step = 0

    def add(self, request: Request) -> None:
        super().add(request)
        self._stale_from_step = 0

    def remove(self, request: Request) -> None:
        super().remove(request)
        if request.finish_reason:
            self._stale_from_step = 0
        else:
            self._ranked.pop()
            self._stale_from_step = self._last_asked_step + 1

    def next(self, view: SchedulerView) -> Request | None:
        if view.step >= self._stale_from_step or not self._ranked:
            candidates = islice(self.waiting, self._window)
            # Sorted and then reversed, so that of equal requests the earliest is last.
            self._ranked = sorted(candidates, key=view.cached_tokens, reverse=True)[::-1]
            self._stale_from_step = NEVER
        self._last_asked_step = view.step
        return self._ranked[-1]
