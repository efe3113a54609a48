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
        # The best last.
        self._ranked: list[Request] = []
        self._ranked_at = 0
        self._stale_from = 0

    def add(self, request: Request) -> None:
        super().add(request)
        self._stale_from = 0

    def remove(self, request: Request) -> None:
        super().remove(request)
        if request.finish_reason:
            self._stale_from = 0
        else:
            self._ranked.pop()
            self._stale_from = self._ranked_at + 1

    def next(self, view: SchedulerView) -> Request | None:
        if view.step >= self._stale_from or not self._ranked:
            self._ranked = sorted(islice(self.waiting, self._window), key=view.cached_tokens, reverse=True)[::-1]
            self._stale_from = NEVER
        self._ranked_at = view.step
        return self._ranked[-1]
