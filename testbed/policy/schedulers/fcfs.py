"""vLLM V1's default."""

from collections import OrderedDict

from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.view import SchedulerView


class FirstComeFirstServed(SchedulerPolicy):
    """Arrivals join the back of the queue, and preempted requests its front."""

    skips_steps = True

    def __init__(self) -> None:
        self._queue: OrderedDict[Request, None] = OrderedDict()

    def add(self, request: Request) -> None:
        self._queue[request] = None
        if request.preemptions:
            self._queue.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self._queue[request]

    def next(self, view: SchedulerView) -> Request | None:
        return next(iter(self._queue))
