"""Routing that keeps a conversation on its replica, unless too much waits there."""

from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Annotated, NamedTuple

from pydantic import Field

from testbed.policy.context import Search
from testbed.policy.prefix_store import PrefixStore
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router
from testbed.policy.routers.prefix_aware import picture_of

_MOST_WAITING = 1024


class _Sent(NamedTuple):
    view: ReplicaView
    prompts: PrefixStore
    # The tokens of each that were new to the replica, the latest first.
    new_tokens: deque[int]


class PrefixBacklog(Router):
    """The most tokens seen before, less `backlog_weight` for each prompt token that waits there.

    Those are reckoned from the last prompts that it sent. Each request there also counts for `load_tokens`.
    It remembers `memory` pools of prompts for each replica, since `--eviction proven` keeps some for that long.
    """

    def __init__(
        self,
        backlog_weight: Annotated[float, Field(ge=0, le=1e6), Search(0.005, 0.5, log=True)] = 0.03,
        load_tokens: Annotated[float, Field(gt=0, le=1e12), Search(4, 4096, log=True)] = 30,
        memory: Annotated[float, Field(ge=1, le=1e3), Search(1, 16, log=True)] = 6,
    ) -> None:
        self._backlog_weight, self._load_tokens, self._memory = backlog_weight, load_tokens, memory
        self._sent: dict[int, _Sent] = {}

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        def known(view: ReplicaView) -> int:
            return self._sent_to(view).prompts.cached_tokens(request.keys, request.prompt_tokens - 1)

        def cost(view: ReplicaView) -> float:
            load = self._load_tokens * (view.running + view.waiting)
            return self._backlog_weight * self._backlog(view) + load - known(view)

        sent = self._sent_to(best := min(replicas, key=cost))
        sent.new_tokens.appendleft(request.prompt_tokens - known(best))
        sent.prompts.store(request.keys, request.prompt_tokens)
        return best

    def _backlog(self, view: ReplicaView) -> float:
        """The prompt before those that wait is taken to be half done."""
        latest = list(islice(self._sent_to(view).new_tokens, view.waiting + bool(view.running)))
        return sum(latest) - sum(latest[view.waiting :]) / 2

    def _sent_to(self, view: ReplicaView) -> _Sent:
        if view.id not in self._sent or self._sent[view.id].view is not view:
            self._sent[view.id] = _Sent(view, picture_of(view, self._memory), deque(maxlen=_MOST_WAITING))
        return self._sent[view.id]
