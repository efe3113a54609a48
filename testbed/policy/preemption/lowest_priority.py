"""vLLM's choice under priority scheduling."""

from collections.abc import Sequence

from testbed.policy.preemption.base import PreemptionPolicy
from testbed.policy.request import Request


class LowestPriority(PreemptionPolicy):
    """The least urgent request yields, and of those the last to arrive."""

    reads = "priority"

    def victim(self, running: Sequence[Request]) -> Request:
        return max(running, key=lambda request: (request.priority, request.arrival_order))
