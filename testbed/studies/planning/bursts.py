"""Tunes and sizes a fleet as a whole, for a trace whose bursts one replica cannot serve at any rate."""

from collections.abc import Iterator

from testbed.config.groups.cluster import MAX_REPLICAS
from testbed.errors import InputError
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.planning.brief_tuning import limits_gaps, with_budget_moved
from testbed.studies.planning.fleets import (
    Cell,
    ReplicaCounts,
    SizedFleet,
    SizingFailure,
    SizingJob,
    failure_of,
    fewest,
    fewest_combined,
    too_few_engines,
)
from testbed.studies.planning.parallel_sizes import ranks_of
from testbed.studies.search.advice import engine_refusal
from testbed.studies.search.probe import ProbeResult
from testbed.studies.tuning.dimensions import BUDGET

# A move of the token budget is so many places among round values, of which two make a factor of 2.
_MOVES = (2,)
_MOVES_UNDER_GAP_LIMIT = (-2, -3, -4, -5, -6, -8, -10)
_MAX_MOVES = 4


def max_replicas_for_trace(job: SizingJob) -> int:
    return MAX_REPLICAS // 4 // ranks_of(job.values)


def size_like_for_bursts(job: SizingJob) -> SizedFleet | SizingFailure | None:
    """Sizes a fleet from a like one that was tuned as a whole. Returns None if its settings do not suit this layout."""
    assert job.fleet
    cell = Cell(job)
    one = ReplicaCounts(0, 1)
    requests = job.fleet["requests"]
    if not _can_start(cell, one):
        return None
    if job.max_engines or cell.short_run(cell.counts).holds or cell.short_probe(one).run_idle(requests).holds:
        return size_for_bursts(job, cell)
    untuned = Cell(job._replace(fleet=job.fleet | {"tuned": {}}))
    idle = untuned.probe(one).run_idle(requests)
    if idle.holds:
        return None
    return failure_of(idle, idle.pressure, cell.requests_sent + untuned.requests_sent)


def size_for_bursts(job: SizingJob, cell: Cell) -> SizedFleet | SizingFailure:
    """Tunes and sizes a fleet for a trace whose bursts take several replicas at any rate."""
    max_replicas = max_replicas_for_trace(job)
    cell = _tune_fleet(job, cell, max_replicas)
    if job.max_engines and not cell.suffices(ReplicaCounts(0, job.max_engines)):
        return too_few_engines(job, cell.last_run, cell.requests_sent)
    replicas = fewest_combined(cell, max_replicas)
    if replicas is None:
        run = cell.last_run_in_full()
        return failure_of(run, run.pressure, cell.requests_sent)
    return cell.fleet | {"replicas": replicas, "cached_share": job.cached_share, "sent": cell.requests_sent}


def _tune_fleet(job: SizingJob, cell: Cell, max_replicas: int) -> Cell:
    """Moves the token budget for as long as that saves a replica on a short run, or lets `max_engines` hold.

    Returns a cell with the best settings. Its `replicas` are a guess, and its `requests_sent` counts all runs.
    """
    too_few = _most_that_fail(cell, job.max_engines or cell.fleet["replicas"], job.max_engines, max_replicas)
    for _ in range(_MAX_MOVES):
        better = too_few and _moved_to_hold(job, cell, ReplicaCounts(0, too_few))
        if not better:
            break
        cell = better
        too_few = _most_that_fail(cell, too_few, job.max_engines, max_replicas)
    cell.fleet = cell.fleet | {"replicas": too_few + 1}
    return cell


def _most_that_fail(cell: Cell, guess: int, max_engines: int, max_replicas: int) -> int:
    """Returns the most replicas that fail a short run, up to `max_engines` or else `max_replicas`."""

    def holds(replicas: int) -> bool:
        return cell.short_run(ReplicaCounts(0, replicas)).holds

    if max_engines and not holds(max_engines):
        return max_engines
    enough = fewest(holds, guess, max_replicas)
    return enough - 1 if enough else max_replicas


def _moved_to_hold(job: SizingJob, cell: Cell, counts: ReplicaCounts) -> Cell | None:
    """Returns a cell with a budget at which `counts` hold, or None if there is none to be found."""
    for moved in _with_other_budgets(job, cell, counts):
        moved_run = moved.short_run(counts)
        if moved_run.holds:
            moved.sent_otherwise = cell.requests_sent
            return moved
        cell.sent_otherwise += moved.requests_sent
        # Gaps stay as they are until a step is short enough, but a smaller budget mends no other limit.
        if not all(map(limits_gaps, _missed_limits(moved_run))):
            break
    return None


def _with_other_budgets(job: SizingJob, cell: Cell, counts: ReplicaCounts) -> Iterator[Cell]:
    """Yields cells whose budgets ease the limits that `counts` miss, if the engine can start with them."""
    tuned = cell.fleet["tuned"]
    limits = cell.probe(counts).backend.limits
    # Without chunks, a smaller budget could turn away a prompt that is too rare for a short run.
    if not (tuned.get(BUDGET) and limits["enable_chunked_prefill"]):
        return
    missed = _missed_limits(cell.short_run(counts))
    missed_gaps = [name for name in missed if limits_gaps(name)]
    # A budget trades the gaps between tokens against the other limits, so it cannot mend both.
    if missed_gaps and missed_gaps != missed:
        return
    for places in _MOVES_UNDER_GAP_LIMIT if missed_gaps else _MOVES:
        moved = Cell(job._replace(fleet=cell.fleet | {"tuned": with_budget_moved(tuned, places)}))
        if not _can_start(moved, counts):
            return
        yield moved


def _missed_limits(run: ProbeResult) -> list[str]:
    return [name for name, pressure in run.pressures.items() if pressure > 0]


def _can_start(cell: Cell, counts: ReplicaCounts) -> bool:
    """Whether the engine starts with a cell's settings, and takes the requests that its fleet was tuned to take."""
    try:
        probe = cell.probe(counts)
    except InputError:
        return False
    backend = probe.backend
    assert isinstance(backend, SimBackend) and probe.source.trace
    workload = probe.source.trace.workload
    longest_request = int((workload.input_tokens + workload.output_tokens).max())
    if backend.limits["max_model_len"] < min(longest_request, cell.fleet["max_model_len"]):
        return False
    return not engine_refusal(probe.settings, backend)
