"""Routers: which replica gets a request."""

from collections.abc import Sequence
from typing import Protocol

from testbed.policy.request import Request
from testbed.policy.view import SchedulerView


class Router(Protocol):
    def route(self, request: Request, replicas: Sequence[SchedulerView]) -> int:
        """The index of a replica."""


class LeastLoaded:
    """vLLM's score, in which waiting requests weigh more once the pool is half full. Ties go to the first."""

    def route(self, request: Request, replicas: Sequence[SchedulerView]) -> int:
        scores = [len(view.running) + view.num_waiting * (1 + 6 * max(0.0, view.kv_usage - 0.5)) for view in replicas]
        return scores.index(min(scores))
