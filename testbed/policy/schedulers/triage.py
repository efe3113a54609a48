"""Misses the TTFT limit with as few requests as it can, by giving the longest prompts a later deadline."""

import heapq
from typing import Annotated

from pydantic import Field

from testbed.config.units import NS_PER_S
from testbed.policy.context import PolicyContext, Search
from testbed.policy.predictor import Batch
from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.view import SchedulerView

_LIMIT_WITHOUT_SLO_NS = NS_PER_S
# Only so many at the front of the queue are planned for. Past that, overload is beyond saving.
_HORIZON = 128


class Triage(SchedulerPolicy):
    """Earliest deadline first. If not all can meet the TTFT SLO, the longest prompts get `patience` times that.

    This is Moore and Hodgson's rule, which leaves the fewest jobs late. Prompts are taken to need `slowdown` times
    as long as they would alone. `ttft_s` takes the place of the SLO, and with neither the limit is 1 s.
    A share `headroom` of the pool is left for running requests to grow into, since a preemption is a long gap.
    """

    skips_steps = True

    def __init__(
        self,
        context: PolicyContext,
        patience: Annotated[float, Field(ge=1, le=1e6), Search(1.2, 4, log=True)] = 2.0,
        slowdown: Annotated[float, Field(gt=0, le=1e3), Search(0.8, 2.5, log=True)] = 1.25,
        headroom: Annotated[float, Field(ge=0, lt=1), Search(0, 0.2)] = 0.02,
        ttft_s: Annotated[float | None, Field(gt=0, le=1e9)] = None,
    ) -> None:
        self._step_ns, self._patience, self._slowdown = context.predictor.step_ns, patience, slowdown
        self._most_usage = 1 - headroom
        self._pool_tokens = context.config.num_blocks * context.config.block_size
        self._ttft_ns = ttft_s and ttft_s * NS_PER_S
        self._due_ns: dict[Request, float] = {}
        self._work_ns: dict[Request, float] = {}
        # Those that cannot be put off: they have been already, or were preempted.
        self._firm: set[Request] = set()
        # The plan stands until the queue changes, so no answer depends on when it is asked for.
        self._first: Request | None = None

    def add(self, request: Request) -> None:
        # One that was preempted is in the middle of its answer.
        self._due_ns[request] = request.arrival_ns + (0 if request.preemptions else self._limit_ns(request))
        if request.preemptions:
            self._firm.add(request)
        self._first = None

    def remove(self, request: Request) -> None:
        del self._due_ns[request]
        self._work_ns.pop(request, None)
        self._firm.discard(request)
        self._first = None

    def next(self, view: SchedulerView) -> Request | None:
        if not self._first:
            if len(self._due_ns) > 1:
                self._put_off_the_longest(view)
            self._first = min(self._due_ns, key=self._due_ns.__getitem__)
        is_tight = view.running and view.kv_usage + self._first.length / self._pool_tokens > self._most_usage
        return None if is_tight else self._first

    def _put_off_the_longest(self, view: SchedulerView) -> None:
        begun = (own for own in view.running if not own.output_tokens and own.computed < own.prompt_tokens)
        end_ns = view.now_ns + sum(self._prompt_ns(own, own.computed) for own in begun)
        longest: list[tuple[float, int, Request]] = []
        for request in heapq.nsmallest(_HORIZON, self._due_ns, key=self._due_ns.__getitem__):
            if request not in self._work_ns:
                self._work_ns[request] = self._prompt_ns(request, view.cached_tokens(request))
            end_ns += self._work_ns[request]
            if request in self._firm:
                continue
            heapq.heappush(longest, (-self._work_ns[request], request.arrival_order, request))
            if end_ns > self._due_ns[request]:
                victim = heapq.heappop(longest)[2]
                end_ns -= self._work_ns[victim]
                self._firm.add(victim)
                self._due_ns[victim] = victim.arrival_ns + self._patience * self._limit_ns(victim)

    def _prompt_ns(self, request: Request, start: int) -> float:
        return self._slowdown * self._step_ns(Batch().plus(start, request.length - start))

    def _limit_ns(self, request: Request) -> float:
        return self._ttft_ns or request.limits.ttft_ns or _LIMIT_WITHOUT_SLO_NS
