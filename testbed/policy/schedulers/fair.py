"""The virtual token counter (Sheng et al., OSDI 2024)."""

from collections import defaultdict
from typing import Annotated

from pydantic import Field

from testbed.policy.context import Search
from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.schedulers.fcfs import FirstComeFirstServed
from testbed.policy.view import SchedulerView


class FairShare(SchedulerPolicy):
    """Admits from the tenant that has had the fewest tokens. An output token counts `output_weight` times."""

    reads = "tenant"

    def __init__(self, output_weight: Annotated[float, Field(ge=0, le=1e6), Search(1, 8)] = 2.0) -> None:
        self._output_weight = output_weight
        self._served: defaultdict[str, float] = defaultdict(float)
        # Of the tenants that have requests waiting.
        self._queues: dict[str, FirstComeFirstServed] = {}
        self._last_to_empty = ""

    def add(self, request: Request) -> None:
        tenant, served = request.tenant, self._served
        if tenant not in self._queues:
            # Time spent away earns no credit.
            served[tenant] = max(served[tenant], min(served[other] for other in self._queues or [self._last_to_empty]))
            self._queues[tenant] = FirstComeFirstServed()
        self._queues[tenant].add(request)

    def remove(self, request: Request) -> None:
        queue = self._queues[request.tenant]
        queue.remove(request)
        if not queue.waiting:
            del self._queues[request.tenant]
            self._last_to_empty = request.tenant
        # A prompt is charged at admission, so that one step does not admit a tenant's whole queue.
        if not (request.finish_reason or request.preemptions or request.passed_over):
            self._served[request.tenant] += request.prompt_tokens

    def next(self, view: SchedulerView) -> Request | None:
        return self._queues[min(self._queues, key=self._served.__getitem__)].next(view)

    def progressed(self, request: Request, tokens: int) -> None:
        if request.pending:
            self._served[request.tenant] += self._output_weight
