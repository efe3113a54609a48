"""Misses the TTFT limit with as few requests as it can, by giving the longest prompts a later deadline."""

import heapq
import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

from pydantic import Field

from testbed.config.slo import ASSUMED_ITL_NS, ASSUMED_TTFT_NS
from testbed.config.units import NS_PER_S
from testbed.policy.context import PolicyContext, Search
from testbed.policy.predictor import Batch
from testbed.policy.ranking import Ranking
from testbed.policy.request import Request
from testbed.policy.schedulers.base import SchedulerPolicy
from testbed.policy.view import SchedulerView

_PATIENCE_WITHOUT_SLO = 2
# One miss breaks a limit on the maximum, so the aim is just short of it.
_SHARE_OF_MAXIMUM = 0.97
# Only so many, whose deadlines come next, are planned for.
_HORIZON = 128
# Beside a piece of this size the weights are read anyway, so decodes add only their own time.
_PIECE_TOKENS = 512
_MIN_SHARE_FOR_PROMPTS = 0.25
# A prompt that is overtaken keeps this share of its time in hand, since predictions err.
_SPARE = 0.1
# Predictions are kept until the predictor has moved by this share.
_MAX_DRIFT = 0.01


@dataclass(slots=True)
class _Case:
    due_ns: float
    arrival_order: int
    request: Request
    work_ns: float
    # Its deadline if it is put off.
    later_ns: float
    # How much sooner than at its deadline it should be served, if others have the time.
    lead_ns: float


_by_deadline = attrgetter("due_ns", "arrival_order")


class Triage(SchedulerPolicy):
    """Earliest deadline first. If not all can meet the TTFT SLO, the longest prompts get `patience` times that.

    This is Moore and Hodgson's rule, which leaves the fewest jobs late. Without `patience` they get the `max_ttft` SLO,
    or else twice the limit. `ttft_s` takes the place of the SLO, and with neither the limit is 1 s.
    It plans afresh for each prompt, by what is cached. Unless chunks are capped, it begins one only as the last ends.
    A prompt moves up by the share of it that is cached, to be served before that is evicted, if none is late for it.
    Prompts are taken to need `slowdown` times their predicted time, and `lag` steps more for a token to come out.
    Since a preemption is a long gap, each running request is left `growth` tokens, up to `headroom` of the pool.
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
        growth: Annotated[float, Field(ge=0, le=1e9), Search(32, 2048, log=True)] = 256,
    ) -> None:
        self._step_ns, self._patience, self._slowdown, self._lag = context.predictor.step_ns, patience, slowdown, lag
        self._headroom, self._growth = headroom, growth
        self._shares_steps = bool(context.config.long_prefill_token_threshold)
        self._pool_tokens = context.config.num_blocks * context.config.block_size
        self._ttft_ns, self._itl_ns = ttft_s and ttft_s * NS_PER_S, context.limits.itl_ns or ASSUMED_ITL_NS
        # Each one's deadline, and that if it is put off.
        self._deadlines_ns: dict[Request, tuple[float, float]] = {}
        # All by their next deadline, and those whose first deadline has not yet been seen to pass, by that.
        self._queue: Ranking[Request] = Ranking()
        self._in_time: Ranking[Request] = Ranking()
        # Each one's cached tokens when its prompt's time was last predicted, and that time.
        self._predictions: dict[Request, tuple[int, float]] = {}
        self._piece_ns = 0
        # The choice stands until the queue changes, so no answer depends on when it is asked for.
        self._first: Request | None = None

    def add(self, request: Request) -> None:
        limit_ns, later_ns = self._limits_ns(request)
        self._deadlines_ns[request] = request.arrival_ns + limit_ns, request.arrival_ns + later_ns
        self._queue.put(request, (request.arrival_ns + limit_ns, request.arrival_order))
        self._in_time.put(request, request.arrival_ns + limit_ns)
        self._first = None

    def remove(self, request: Request) -> None:
        del self._deadlines_ns[request]
        self._queue.remove(request)
        if request in self._in_time:
            self._in_time.remove(request)
        self._predictions.pop(request, None)
        self._first = None

    def next(self, view: SchedulerView) -> Request | None:
        if not self._shares_steps and _is_amid_a_prompt(view):
            return None
        self._first = self._first or self._choose(view)
        headroom = min(self._headroom, self._growth * len(view.running) / self._pool_tokens)
        is_tight = view.running and view.kv_usage + self._first.length / self._pool_tokens > 1 - headroom
        return None if is_tight else self._first

    def _choose(self, view: SchedulerView) -> Request:
        now_ns = view.now_ns
        self._put_off_the_overdue(now_ns)
        first = self._queue.first()
        # Nobody may overtake a request that has missed its later deadline too, so there is nothing to plan.
        if len(self._queue) == 1 or self._deadlines_ns[first][1] <= now_ns:
            return first
        self._forget_outdated_predictions()
        step_ns, pace = self._under_load(view)
        start_ns = now_ns + self._lag * step_ns
        if self._shares_steps:
            begun = (own for own in view.running if own.computed < own.prompt_tokens)
            start_ns += pace * sum(self._prompt_ns(own, own.computed) for own in begun)
        cases = [self._case_of(request, view.cached_tokens(request), pace) for request in self._queue.firsts(_HORIZON)]
        _put_off_the_longest(cases, start_ns)
        return _first_of(sorted(cases, key=_by_deadline), start_ns)

    def _put_off_the_overdue(self, now_ns: int) -> None:
        while self._in_time:
            request = self._in_time.first()
            due_ns, later_ns = self._deadlines_ns[request]
            if due_ns > now_ns:
                return
            self._in_time.remove(request)
            self._queue.put(request, (later_ns, request.arrival_order))

    def _forget_outdated_predictions(self) -> None:
        """The real engine's predictor learns as it goes. The simulator's never changes."""
        piece_ns = self._step_ns(Batch().plus(0, _PIECE_TOKENS))
        if abs(piece_ns - self._piece_ns) > _MAX_DRIFT * self._piece_ns:
            self._piece_ns = piece_ns
            self._predictions.clear()

    def _case_of(self, request: Request, cached: int, pace: float) -> _Case:
        due_ns, later_ns = self._deadlines_ns[request]
        lead_ns = (due_ns - request.arrival_ns) * cached / request.length
        prediction = self._predictions.get(request)
        if prediction is None or prediction[0] != cached:
            prediction = self._predictions[request] = cached, self._prompt_ns(request, cached)
        return _Case(due_ns, request.arrival_order, request, pace * prediction[1], later_ns, lead_ns)

    def _prompt_ns(self, request: Request, start: int) -> float:
        return self._slowdown * self._step_ns(Batch().plus(start, request.length - start))

    def _under_load(self, view: SchedulerView) -> tuple[float, float]:
        """How long a full step takes, and by what factor its decodes slow prompts down."""
        decodes = view.planned()._replace(prefills=())
        step_ns = max(1, min(self._itl_ns, self._step_ns(decodes.plus(0, view.config.max_num_batched_tokens))))
        decodes_ns = self._step_ns(decodes.plus(0, _PIECE_TOKENS)) - self._step_ns(Batch().plus(0, _PIECE_TOKENS))
        return step_ns, 1 / max(_MIN_SHARE_FOR_PROMPTS, 1 - decodes_ns / step_ns)

    def _limits_ns(self, request: Request) -> tuple[float, float]:
        """How long it may wait, and how long if it is put off. One that was preempted may be amid its answer."""
        if request.preemptions:
            return 0, 0
        limit_ns = self._ttft_ns or request.limits.ttft_ns or ASSUMED_TTFT_NS
        if self._patience is None and request.limits.max_ttft_ns:
            return limit_ns, max(limit_ns, _SHARE_OF_MAXIMUM * request.limits.max_ttft_ns)
        return limit_ns, (self._patience or _PATIENCE_WITHOUT_SLO) * limit_ns


def _is_amid_a_prompt(view: SchedulerView) -> bool:
    """Whether this step leaves a part of the latest prompt for later."""
    latest = next(reversed(view.running), None)
    if latest is None or latest.computed >= latest.prompt_tokens - 1:
        return False
    pieces = view.planned().prefills
    return not pieces or sum(pieces[-1]) < latest.prompt_tokens


def _put_off_the_longest(cases: list[_Case], start_ns: float) -> None:
    """Goes through them by deadline. While one would end late, the longest up to it gets its later deadline."""
    for case in cases:
        if start_ns + case.work_ns > case.due_ns:
            case.due_ns = case.later_ns
    ahead = sorted((case.due_ns, case.arrival_order, case) for case in cases)
    end_ns = start_ns
    longest: list[tuple[float, int, _Case]] = []
    while ahead:
        case = heapq.heappop(ahead)[2]
        due_ns, end_ns = case.due_ns, end_ns + case.work_ns
        heapq.heappush(longest, (-case.work_ns, case.arrival_order, case))
        while longest and end_ns > due_ns:
            victim = heapq.heappop(longest)[2]
            # It makes no room if it would still come first.
            if victim.later_ns <= due_ns:
                continue
            end_ns -= victim.work_ns
            victim.due_ns = victim.later_ns
            heapq.heappush(ahead, (victim.due_ns, victim.arrival_order, victim))
            if victim is case:
                break


def _first_of(by_deadline: list[_Case], start_ns: float) -> Request:
    """Of those that could go first and make none late, the one whose turn is soonest."""
    free, end_ns, slack_ns = [], start_ns, math.inf
    for case in by_deadline:
        if case.work_ns <= slack_ns:
            free.append(case)
        end_ns += case.work_ns
        slack_ns = min(slack_ns, (1 - _SPARE) * (case.due_ns - start_ns) - (end_ns - start_ns))
    return min(free, key=lambda case: case.due_ns - case.lead_ns).request
