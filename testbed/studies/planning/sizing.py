"""The jobs of a plan: how many replicas of a kind it takes, whether that many hold, and how much more they could serve.

A journal hashes each job function's name.
"""

import math
from typing import NotRequired, TypedDict

from testbed.config.groups.load import MAX_REQUESTS
from testbed.config.settings import Settings, parse_settings
from testbed.errors import InputError
from testbed.studies.planning.brief_tuning import BriefTuning, fails_on_bursts, tune_briefly, tune_from
from testbed.studies.planning.bursts import max_replicas_for_trace, size_for_bursts, size_like_for_bursts
from testbed.studies.planning.fleets import (
    Cell,
    ReplicaCounts,
    SizedFleet,
    SizingFailure,
    SizingJob,
    failure_of,
    fewest,
    fewest_combined,
    sizing_margin,
    too_few_engines,
    without_headroom,
)
from testbed.studies.planning.screening import SCREENING_REQUESTS
from testbed.studies.planning.shared_prefixes import cold_start_requests, lead_in_of, with_share_of_prefixes
from testbed.studies.planning.stretch import busiest_stretch
from testbed.studies.planning.summary import OneFewer
from testbed.studies.search.bracket import CapacityBracket, find_bracket
from testbed.studies.search.capacity import SearchBudget, run_until_clear
from testbed.studies.search.probe import ProbeResult
from testbed.studies.tuning.holdout import Holdout
from testbed.workload.source import LoadSource

_TUNING_REQUESTS = 1200
_TUNING_TRIALS = 7
_SIZING_REQUESTS = 4000
# After a lead-in, a run may have this share of those.
_SHARE_AFTER_LEAD_IN = 0.75
# A sizing run lasts at least this share of the time in which the warm-up would be its usual share.
_SIZING_DURATION_SHARE = 0.7
# A confirming run is this many times as long as a sizing run, and may grow by the second factor to become clear.
_CONFIRMING_FACTOR = 3
_CONFIRMING_GROWTH = 2
# A fleet that falls behind at this share of the rate by the default settings cannot be tuned to serve all of it.
_UNTUNED_SHARE = 0.85
# A larger fleet is simulated as one of several equal cells, each with its share of the load.
_MAX_CELL_REPLICAS = 32
# Engines of data-parallel ranks fill a cell at so many ranks, but not before there are this many of them.
_MAX_CELL_RANKS = 128
_MIN_CELL_ENGINES = 8
_ROUGH_PRECISION = 0.15
_FINE_PRECISION = 0.06
# The pressure of a statistic that is far below its limit.
_FAR_BELOW = math.log(0.6)


class OneFewerResult(OneFewer):
    sent: int


class HeadroomResult(TypedDict):
    headroom: float
    capacity_factor: float
    binds: str
    sent: int


class DefaultsResult(TypedDict):
    holds: bool
    good_share: float
    sent: int


class ResizeResult(TypedDict):
    """The counts of one cell. They are None if no number would do."""

    replicas: int | None
    prefill: NotRequired[int | None]
    sent: int


class CapacityResult(HeadroomResult):
    held_rate: float
    failed_rate: float


def tune_one_engine(job: SizingJob, trials: int = _TUNING_TRIALS) -> BriefTuning:
    """Tunes from the job's fleet, which is of a like layout. Without one, or if that fails, it starts afresh."""
    sent = 0
    values = job.values
    if job.fleet:
        values = with_share_of_prefixes(values, job.fleet["replicas"])
    if job.fleet and job.fleet["rate_each"]:
        tuning = tune_from(values, job.fleet, _TUNING_REQUESTS, job.error_side)
        if tuning.best["state"] == "complete":
            return tuning
        sent = tuning.requests_sent
    tuning = tune_briefly(values, trials, _TUNING_REQUESTS, job.error_side)
    return tuning._replace(requests_sent=sent + tuning.requests_sent)


def size_combined(job: SizingJob) -> SizedFleet | SizingFailure:
    """Tunes one replica, and finds the fewest that serve the rate, up to the job's `max_engines`."""
    if job.fleet and not job.fleet["rate_each"] and (sized := size_like_for_bursts(job)):
        return sized
    # Without shared prefixes, a burst has shown what this run would.
    if job.max_engines and job.cached_share and (failure := _falls_behind_untuned(job)):
        return failure
    tuning = tune_one_engine(job)
    best = tuning.best
    settings = parse_settings("plan", job.values)
    trace = Holdout.of(settings, split=False)
    timed = bool(trace and trace.timed)
    has_bursts = fails_on_bursts(best, settings)
    if best["state"] != "complete" and not has_bursts:
        return SizingFailure(
            reason=best.get("reason") or best["error"],
            tightest=best.get("tightest"),
            violation=best.get("violation", 1e6),
            sent=tuning.requests_sent,
        )

    max_replicas = max_replicas_for_trace(job) if timed else 0
    rate_each = best.get("request_rate", 0)
    guess = job.rate / rate_each if rate_each else 2
    if job.cached_share and job.fleet:
        # Caches that add up, or that a router scatters, make one replica a poor guide to a fleet.
        guess = job.fleet["replicas"] * job.fleet["cells"]
    fleet = _estimate_fleet(tuning, job.rate, min(guess, job.max_engines or guess), trace, settings)
    sent = tuning.requests_sent
    cell = Cell(job._replace(fleet=fleet))
    if has_bursts:
        cell.sent_otherwise = sent
        return size_for_bursts(job, cell)
    if job.max_engines and not cell.suffices(_largest_cell(job, fleet)):
        return too_few_engines(job, cell.last_run, sent + cell.requests_sent)
    while True:
        replicas = fewest_combined(cell, max_replicas)
        if replicas is None:
            run = cell.last_run_in_full()
            return failure_of(run, run.pressure, sent + cell.requests_sent)
        sent += cell.requests_sent
        refined = _estimate_fleet(tuning, job.rate, replicas * fleet["cells"], trace, settings)
        # Each cell sees all shared prefixes, so a fleet that turns out to need fewer cells needs fewer replicas too.
        if not job.cached_share or refined["cells"] >= fleet["cells"]:
            return fleet | {"replicas": replicas, "cached_share": job.cached_share, "sent": sent}
        fleet = refined
        cell = Cell(job._replace(fleet=fleet))


def _falls_behind_untuned(job: SizingJob) -> SizingFailure | None:
    """Rules out `max_engines` in one run, if they are too far from keeping up for any tuning to help."""
    assert job.fleet
    cell = Cell(job._replace(fleet=job.fleet | {"tuned": {}}))
    probe = cell.probe(_largest_cell(job, job.fleet))
    run = probe(_UNTUNED_SHARE * cell.rate, job.fleet["requests"] // 2)
    return too_few_engines(job, run, cell.requests_sent) if run.overloaded else None


def _largest_cell(job: SizingJob, fleet: SizedFleet) -> ReplicaCounts:
    return ReplicaCounts(0, math.ceil(job.max_engines / fleet["cells"]))


def size_if_as_good(job: SizingJob) -> SizedFleet | SizingFailure:
    """Runs a fleet with other levers at `must_hold_at`, as `bracket_capacity` would. If it holds, trims it."""
    cell = Cell(job)
    probe = cell.short_probe(cell.counts)
    run = probe(job.must_hold_at / cell.fleet["cells"], _bracketing_requests(cell))
    if not run.holds:
        return failure_of(run, run.pressure, cell.requests_sent)
    if job.adds_tier and not run.summary.get("tier_tokens"):
        # The run was the same as without it, so it held by luck.
        return SizingFailure(reason="No request found its prefix in the tier.", is_unused=True, sent=cell.requests_sent)
    # A bar on a trace's busiest stretch may be under the rate, and says nothing of the rest of the trace.
    if cell.fleet.get("stretch") and not cell.suffices(cell.counts):
        return failure_of(cell.last_run, cell.last_run.pressure, cell.requests_sent)
    counts = _trimmed(cell, cell.counts, too_few=ReplicaCounts(0, 0))
    return cell.fleet | {"prefill": counts.prefill, "replicas": counts.replicas, "sent": cell.requests_sent}


def confirm(job: SizingJob) -> SizedFleet | SizingFailure:
    """Finds the fewest replicas that hold on a fresh seed, with runs that lengthen until they are clear.

    A fleet that fails for the first time comes back one larger and unconfirmed, since another may now be cheaper.
    """
    cell = Cell(job, is_confirming=True)
    fleet = cell.fleet
    budget = SearchBudget(_confirming_requests(cell), _CONFIRMING_GROWTH, _CONFIRMING_GROWTH)
    runs: dict[int, ProbeResult] = {}

    def holds(replicas: int) -> bool:
        probe = cell.probe(cell.scaled_to(replicas))
        rate = cell.rate if probe.source.timed else cell.rate * sizing_margin(probe.error)
        runs[replicas] = run_until_clear(probe, rate, budget)
        return holds_clearly(runs[replicas])

    def with_one_fewer(replicas: int) -> SizedFleet:
        resized = fleet if replicas == fleet["replicas"] else without_headroom(fleet)
        run = runs.get(replicas - 1)
        if run is None or cell.probe(cell.scaled_to(replicas - 1)).error.is_exact:
            return resized
        return resized | {"one_fewer": {"holds": run.holds, "clear": run.clear, "statistics": run.slo_statistics}}

    sized = fleet["replicas"]
    if "too_few" not in fleet and not holds(sized):
        grown = cell.scaled_to(sized + 1)
        return with_one_fewer(grown.replicas) | {
            "replicas": grown.replicas,
            "prefill": grown.prefill,
            "too_few": sized,
            "sent": cell.requests_sent,
        }
    replicas = fewest(holds, sized, too_few=fleet.get("too_few", 0))
    if replicas is None:
        return failure_of(runs[max(runs)], 0, cell.requests_sent)
    run = runs[replicas]
    return with_one_fewer(replicas) | {
        "prefill": cell.scaled_to(replicas).prefill,
        "replicas": replicas,
        "confirmed": True,
        "checked_rate": run.rate * fleet["cells"],
        "good_share": run.summary["good_share"],
        "statistics": run.slo_statistics,
        "summary": run.summary,
        "sent": cell.requests_sent,
    }


def one_fewer(job: SizingJob) -> OneFewerResult:
    """Runs the fleet less one replica, on the requests that confirmed it."""
    cell = Cell(job, is_confirming=True)
    probe = cell.probe(cell.scaled_to(cell.fleet["replicas"] - 1))
    run = probe.run_exactly(cell.rate, _confirming_requests(cell))
    return {"holds": run.holds, "clear": run.clear, "statistics": run.slo_statistics, "sent": cell.requests_sent}


def _confirming_requests(cell: Cell) -> int:
    return _CONFIRMING_FACTOR * cell.fleet["requests"] + cold_start_requests(cell.probe(cell.counts).settings)


def estimate_headroom(job: SizingJob) -> HeadroomResult:
    """Finds roughly the share by which the fleet's capacity is above the rate."""
    cell = Cell(job)
    return _headroom(cell, _bracket(cell, cell.fleet["requests"], _ROUGH_PRECISION))


def bracket_capacity(job: SizingJob) -> CapacityResult:
    """Finds the headroom precisely enough to choose between fleets."""
    cell = Cell(job)
    bracket = _bracket(cell, _bracketing_requests(cell), _FINE_PRECISION)
    cells = cell.fleet["cells"]
    held_rate = bracket.below.rate * cells if bracket.below else 0
    return {**_headroom(cell, bracket), "held_rate": held_rate, "failed_rate": bracket.above.rate * cells}


def _bracketing_requests(cell: Cell) -> int:
    # Beside an error of the cost model, longer runs would add only digits.
    return cell.fleet["requests"] * (2 if cell.probe(cell.counts).error.is_exact else 1)


def _bracket(cell: Cell, requests: int, precision: float) -> CapacityBracket:
    fleet = cell.fleet
    if "too_few" in fleet:
        guess = cell.rate * fleet["replicas"] / fleet["too_few"]
    elif fleet["prefill"]:
        guess = cell.rate
    else:
        guess = max(cell.rate, fleet["replicas"] * fleet["rate_each"])
    if fleet.get("cached_share") and fleet["replicas"] > 1:
        # One replica is a poor guide to caches that add up. The capacity is above the rate by less than a replica's.
        guess = cell.rate * math.sqrt(fleet["replicas"] / (fleet["replicas"] - 1))
    if "capacity_factor" in fleet and not fleet.get("stretch") and cell.probe(cell.counts).source.timed:
        guess = cell.rate * max(1, fleet["capacity_factor"]) * (1 + precision / 2)
    return find_bracket(cell.short_probe(cell.counts), guess, requests, precision, precision)


def _headroom(cell: Cell, bracket: CapacityBracket) -> HeadroomResult:
    factor = bracket.rate * cell.lasting_share / cell.rate
    headroom = max(0.0, factor - 1)
    if not cell.fleet.get("stretch"):
        factor = 1 + headroom
    return {"headroom": headroom, "capacity_factor": factor, "binds": bracket.binds, "sent": cell.requests_sent}


def at_defaults(job: SizingJob) -> DefaultsResult:
    """Runs a fleet, whose tuned values the planner has taken out, at the rate."""
    cell = Cell(job)
    run = cell.probe(cell.counts).run_exactly(cell.rate, cell.fleet["requests"])
    return {"holds": run.holds, "good_share": run.summary["good_share"], "sent": cell.requests_sent}


def resize(job: SizingJob) -> ResizeResult:
    """Sizes the fleet again, on a faster or a slower side of the cost model's error than it was confirmed on."""
    if job.error_side.share != 0 and not job.error_side.fast:
        return grow(job)
    return trim(job)


def grow(job: SizingJob) -> ResizeResult:
    """Sizes the fleet for slower steps or tighter limits, with the same settings."""
    cell = Cell(job._replace(needs_whole_trace=True))
    counts = cell.counts
    # The SLOs are out of reach if even an idle engine misses them.
    one = cell.scaled_to(1)
    probes = [cell.short_probe(one), cell.probe(one)] if cell.fleet.get("stretch") else [cell.probe(one)]
    if not any(probe.run_idle(SCREENING_REQUESTS).holds for probe in probes):
        return {"replicas": None, "sent": cell.requests_sent}
    start = round(counts.replicas * cell.probe(counts).error.step_factor)
    enough = fewest(lambda count: cell.suffices(cell.scaled_to(count)), start, too_few=counts.replicas - 1)
    if enough is None:
        return {"replicas": None, "sent": cell.requests_sent}
    counts = _trimmed(cell, cell.scaled_to(enough), ReplicaCounts(counts.prefill - 1, counts.replicas - 1))
    return {"replicas": counts.replicas, "prefill": counts.prefill, "sent": cell.requests_sent}


def trim(job: SizingJob) -> ResizeResult:
    """Sizes the fleet for faster steps or looser limits, with the same settings."""
    cell = Cell(job._replace(needs_whole_trace=True))
    sized_under = Cell(job._replace(other_side=None)).probe(cell.counts).error
    step_share = cell.probe(cell.counts).error.step_factor / sized_under.step_factor
    guess = math.ceil(cell.counts.replicas * step_share / (1 + cell.fleet.get("headroom", 0)))
    counts = _trimmed(cell, cell.counts, too_few=ReplicaCounts(0, 0), guess=guess)
    return {"replicas": counts.replicas, "prefill": counts.prefill, "sent": cell.requests_sent}


def _trimmed(cell: Cell, enough: ReplicaCounts, too_few: ReplicaCounts, guess: int = 0) -> ReplicaCounts:
    """Takes what it can spare from each side of a fleet that suffices, since an error need not move both alike."""

    def suffices(counts: ReplicaCounts) -> bool:
        is_known = counts.prefill == enough.prefill and counts.replicas >= enough.replicas
        return is_known or cell.suffices(counts)

    prefill = enough.prefill
    start = guess or enough.replicas
    replicas = fewest(lambda count: suffices(ReplicaCounts(prefill, count)), start, enough.replicas, too_few.replicas)
    assert replicas
    if prefill:
        spared = fewest(lambda count: suffices(ReplicaCounts(count, replicas)), prefill, too_few=too_few.prefill)
        return ReplicaCounts(spared or prefill, replicas)
    return ReplicaCounts(0, replicas)


def _estimate_fleet(
    tuning: BriefTuning, rate: float, replicas: float, trace: Holdout | None, settings: Settings
) -> SizedFleet:
    """Returns a combined fleet of about so many `replicas`, to start sizing from. Raises `InputError`."""
    timed = bool(trace and trace.timed)
    cell_engines = min(_MAX_CELL_REPLICAS, max(_MIN_CELL_ENGINES, _MAX_CELL_RANKS // (settings.attn_dp_size or 1)))
    cells = 1 if timed else math.ceil(replicas / cell_engines)
    steady_requests = round(_SIZING_DURATION_SHARE * tuning.best.get("warm_up_s", 0) * rate / cells, -2)
    least_share = _SHARE_AFTER_LEAD_IN if lead_in_of(settings) else 1
    requests = int(max(least_share * _SIZING_REQUESTS, steady_requests, tuning.best.get("requests_for_programs", 0)))
    if not timed and requests * _CONFIRMING_FACTOR * _CONFIRMING_GROWTH > MAX_REQUESTS:
        raise InputError(
            f"This load takes so long to warm up that a run would need over {MAX_REQUESTS:,} requests. "
            "Lower --think-time, --turns or --request-rate."
        )
    fleet: SizedFleet = {
        "tuned": tuning.best["values"],
        "equally_good_defaults": None,
        "rate_each": tuning.best.get("request_rate", 0),
        "caches_collapse": tuning.best.get("caches_collapse", False),
        "tuning_requests": tuning.best["requests"],
        "max_model_len": tuning.best["engine"]["max_model_len"],
        "cells": cells,
        "requests": requests,
        "selection": {},
        "prefill": 0,
        "replicas": min(cell_engines, math.ceil(replicas / cells)),
        "sent": tuning.requests_sent,
    }
    if tuning.equally_good_defaults:
        fleet["equally_good_defaults"] = tuning.equally_good_defaults["values"]
    if trace:
        fleet["requests"] = trace.covering_run(requests)
        fleet["selection"] = trace.whole
        fleet["stretch"] = busiest_stretch(LoadSource(settings), rate)
    return fleet


def holds_clearly(run: ProbeResult) -> bool:
    # A percentile too high for any run to pin down passes if it is far below its limit.
    is_far_below = all(pressure < _FAR_BELOW for pressure in run.limit_pressures)
    return run.holds and (run.clear or (is_far_below and run.summary["steady"] is True))
