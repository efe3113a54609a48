"""Preemption policies: who gives up its blocks when a running request needs one and none is free."""

from collections.abc import Sequence
from typing import Protocol

from testbed.policy.request import Request


class PreemptionPolicy(Protocol):
    def victim(self, running: Sequence[Request]) -> Request:
        """One of `running`, which is in order of latest admission and includes the request in need."""


class Latest:
    """vLLM's choice under FCFS: the request admitted last."""

    def victim(self, running: Sequence[Request]) -> Request:
        return running[-1]


class LowestPriority:
    """vLLM's choice under priority scheduling: the least urgent, and of those the last to arrive."""

    def victim(self, running: Sequence[Request]) -> Request:
        return max(running, key=lambda request: (request.priority, request.arrival_order))
