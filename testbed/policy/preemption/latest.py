"""vLLM's choice under FCFS."""

from collections.abc import Sequence

from testbed.policy.preemption.base import PreemptionPolicy
from testbed.policy.request import Request


class Latest(PreemptionPolicy):
    """The request admitted last yields."""

    def victim(self, running: Sequence[Request]) -> Request:
        return running[-1]
