"""vLLM V1's default."""

from collections import OrderedDict

from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.view import SchedulerView


class FirstComeFirstServed(SchedulerPolicy):
    """vLLM V1: in order of arrival, with running requests served first. With a small budget it is Sarathi.

    Preempted requests rejoin the queue at its front, and so do further answers to a prompt that has been computed.
    """

    skips_steps = True

    def __init__(self) -> None:
        self.waiting: OrderedDict[Request, None] = OrderedDict()

    def add(self, request: Request) -> None:
        self.waiting[request] = None
        if request.preemptions or request.fork_of or request.passed_over:
            self.waiting.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self.waiting[request]

    def next(self, view: SchedulerView) -> Request | None:
        return next(iter(self.waiting))
