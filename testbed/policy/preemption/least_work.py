"""The choice that wastes least."""

from collections.abc import Sequence

from testbed.policy.preemption.base import PreemptionPolicy
from testbed.policy.request import Request


class LeastWork(PreemptionPolicy):
    """The request with the fewest tokens to recompute or swap yields, and of those the last admitted."""

    def victim(self, running: Sequence[Request]) -> Request:
        return min(reversed(running), key=lambda request: request.computed)
