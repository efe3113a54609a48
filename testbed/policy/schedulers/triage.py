"""Misses the TTFT limit with as few requests as it can, by giving the longest prompts a later deadline."""

import heapq
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from testbed.config.slo import ASSUMED_ITL_NS, ASSUMED_TTFT_NS
from testbed.config.units import NS_PER_S
from testbed.policy.context import PolicyContext, Search
from testbed.policy.predictor import Batch
from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.view import SchedulerView

_PATIENCE_WITHOUT_SLO = 2
# One miss breaks a limit on the maximum, so the aim is just short of it.
_SHARE_OF_MAXIMUM = 0.97
# Only so many at the front of the queue are planned for. Past that, overload is beyond saving.
_HORIZON = 128
# Beside a piece of this size the weights are read anyway, so decodes add only their own time.
_PIECE_TOKENS = 512
_LEAST_SHARE_FOR_PROMPTS = 0.25


@dataclass(slots=True)
class _Case:
    # The queue is served in this order. It is the deadline, or earlier for a prompt that is partly cached.
    turn_ns: float
    due_ns: float
    work_ns: float
    # It cannot be put off: it has been already, or was preempted.
    is_firm: bool


class Triage(SchedulerPolicy):
    """Earliest deadline first. If not all can meet the TTFT SLO, the longest prompts get `patience` times that.

    This is Moore and Hodgson's rule, which leaves the fewest jobs late. Without `patience` they get the `max_ttft` SLO,
    or else twice the limit. `ttft_s` takes the place of the SLO, and with neither the limit is 1 s.
    A prompt moves up by the share of it that is cached, so that it is served before that is evicted.
    Prompts are taken to need `slowdown` times their predicted time, and `lag` steps more for a token to come out.
    A share `headroom` of the pool is left for running requests to grow into, since a preemption is a long gap.
    """

    skips_steps = True

    def __init__(
        self,
        context: PolicyContext,
        patience: Annotated[float | None, Field(ge=1, le=1e6), Search(1.2, 4, log=True)] = None,
        slowdown: Annotated[float, Field(gt=0, le=1e3), Search(0.8, 1.6, log=True)] = 1.05,
        headroom: Annotated[float, Field(ge=0, lt=1), Search(0, 0.2)] = 0.06,
        ttft_s: Annotated[float | None, Field(gt=0, le=1e9)] = None,
        lag: Annotated[float, Field(ge=0, le=1e3), Search(0, 4)] = 2.0,
    ) -> None:
        self._step_ns, self._patience, self._slowdown, self._lag = context.predictor.step_ns, patience, slowdown, lag
        self._most_usage = 1 - headroom
        self._pool_tokens = context.config.num_blocks * context.config.block_size
        self._ttft_ns, self._itl_ns = ttft_s and ttft_s * NS_PER_S, context.limits.itl_ns or ASSUMED_ITL_NS
        self._new: dict[Request, None] = {}
        self._cases: dict[Request, _Case] = {}
        # The plan stands until the queue changes, so no answer depends on when it is asked for.
        self._first: Request | None = None

    def add(self, request: Request) -> None:
        self._new[request] = self._first = None

    def remove(self, request: Request) -> None:
        del (self._new if request in self._new else self._cases)[request]
        self._first = None

    def next(self, view: SchedulerView) -> Request | None:
        if not self._first:
            self._cases |= {request: self._case_of(request, view) for request in self._new}
            self._new.clear()
            if len(self._cases) > 1:
                self._put_off_the_longest(view)
            self._first = min(self._cases, key=self._turn_ns)
        is_tight = view.running and view.kv_usage + self._first.length / self._pool_tokens > self._most_usage
        return None if is_tight else self._first

    def _case_of(self, request: Request, view: SchedulerView) -> _Case:
        cached = view.cached_tokens(request)
        # One that was preempted is in the middle of its answer.
        allowed_ns = 0 if request.preemptions else self._limit_ns(request)
        due_ns, work_ns = request.arrival_ns + allowed_ns, self._prompt_ns(request, cached)
        return _Case(due_ns - allowed_ns * cached / request.length, due_ns, work_ns, bool(request.preemptions))

    def _put_off_the_longest(self, view: SchedulerView) -> None:
        step_ns, pace = self._under_load(view)
        begun = (own for own in view.running if not own.output_tokens and own.computed < own.prompt_tokens)
        end_ns = view.now_ns + self._lag * step_ns + pace * sum(self._prompt_ns(own, own.computed) for own in begun)
        longest: list[tuple[float, int, Request]] = []
        for request in heapq.nsmallest(_HORIZON, self._cases, key=self._turn_ns):
            case = self._cases[request]
            end_ns += pace * case.work_ns
            if not case.is_firm:
                heapq.heappush(longest, (-case.work_ns, request.arrival_order, request))
            while longest and end_ns > case.due_ns:
                victim = heapq.heappop(longest)[2]
                put_off = self._cases[victim]
                end_ns -= pace * put_off.work_ns
                put_off.is_firm = True
                put_off.turn_ns = put_off.due_ns = victim.arrival_ns + self._later_limit_ns(victim)
                if victim is request:
                    break

    def _under_load(self, view: SchedulerView) -> tuple[float, float]:
        """How long a full step takes, and by what factor its decodes slow prompts down."""
        decodes = view.planned()._replace(prefills=())
        step_ns = max(1, min(self._itl_ns, self._step_ns(decodes.plus(0, view.config.max_num_batched_tokens))))
        decodes_ns = self._step_ns(decodes.plus(0, _PIECE_TOKENS)) - self._step_ns(Batch().plus(0, _PIECE_TOKENS))
        return step_ns, 1 / max(_LEAST_SHARE_FOR_PROMPTS, 1 - decodes_ns / step_ns)

    def _turn_ns(self, request: Request) -> float:
        return self._cases[request].turn_ns

    def _prompt_ns(self, request: Request, start: int) -> float:
        return self._slowdown * self._step_ns(Batch().plus(start, request.length - start))

    def _limit_ns(self, request: Request) -> float:
        return self._ttft_ns or request.limits.ttft_ns or ASSUMED_TTFT_NS

    def _later_limit_ns(self, request: Request) -> float:
        limit_ns = self._limit_ns(request)
        if self._patience is None and request.limits.max_ttft_ns:
            return max(limit_ns, _SHARE_OF_MAXIMUM * request.limits.max_ttft_ns)
        return (self._patience or _PATIENCE_WITHOUT_SLO) * limit_ns
