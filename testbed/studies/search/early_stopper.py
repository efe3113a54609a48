"""Notices, while a run is under way, that it can no longer meet its SLOs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from testbed.config.slo import PROGRAM_E2E, Slo
from testbed.policy.request import Request
from testbed.workload.workload import Workload

# A trimmed run is hopeless with this many times the misses that a percentile allows it in all, and a few more.
_TIMES_ALLOWED = 3
_SPARE_MISSES = 8
# For a limit on a mean, it is hopeless once a third of its requests have taken this many times the limit.
_TIMES_THE_MEAN = 4


@dataclass(slots=True)
class _MissBudget:
    metric: str
    limit_ns: float
    misses_left: float
    # The programs that have been counted as misses.
    late_programs: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, slo: Slo, count: int, times_allowed: int) -> "_MissBudget":
        """`count` is how many requests or programs the SLO is judged on."""
        if slo.quantile is None:
            limit_ns = slo.limit_ns * _TIMES_THE_MEAN
            share = 1 / 3
        else:
            limit_ns = slo.limit_ns
            share = times_allowed * (1 - slo.quantile)
        return cls(slo.metric, limit_ns, share * count + _SPARE_MISSES)


class EarlyStopper:
    """Stops a run that can no longer meet its SLOs.

    Counts misses from lower bounds: queueing time for TTFT, time in the engine for e2e, and a program's time so far.
    """

    def __init__(self, slos: Sequence[Slo], workload: Workload, is_trimmed: bool = True) -> None:
        """The requests of the workload's lead-in do not count. Unless the run is trimmed, all the others do."""
        times_allowed = _TIMES_ALLOWED if is_trimmed else 1
        self._lead_in = workload.lead_in
        requests = len(workload) - workload.lead_in
        counts = {"ttft": requests, "e2e": requests, PROGRAM_E2E: int(workload.openers[workload.lead_in :].sum())}
        self._budgets = [_MissBudget.of(slo, counts[slo.metric], times_allowed) for slo in slos if slo.metric in counts]
        self._program_starts_ns: dict[int, int] = {}

    def should_stop(self, request: Request) -> bool:
        """Counts a finished request's misses, and returns whether the run is now hopeless."""
        if request.id < self._lead_in:
            return False
        for budget in self._budgets:
            if budget.metric == PROGRAM_E2E and request.program >= 0:
                is_miss = self._makes_program_late(request, budget)
            else:
                end_ns = request.first_admitted_ns if budget.metric == "ttft" else request.finish_ns
                is_miss = end_ns - request.arrival_ns > budget.limit_ns
            if is_miss:
                budget.misses_left -= 1
                if budget.misses_left < 0:
                    return True
        return False

    def _makes_program_late(self, request: Request, budget: _MissBudget) -> bool:
        """Returns whether this is the first of its program's calls to end after the limit."""
        start_ns = self._program_starts_ns.setdefault(request.program, request.arrival_ns)
        if request.finish_ns - start_ns <= budget.limit_ns or request.program in budget.late_programs:
            return False
        budget.late_programs.add(request.program)
        return True
