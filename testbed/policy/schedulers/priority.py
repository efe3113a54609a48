"""vLLM V1's priority scheduling."""

from testbed.policy.request import Request
from testbed.policy.schedulers.base import RankedScheduler


class Priority(RankedScheduler):
    """The most urgent request is admitted first, and the least urgent is preempted first."""

    skips_steps = True
    reads = "priority"
    default_preemption = "lowest-priority"

    def rank(self, request: Request) -> int:
        return request.priority
