"""The highest rate at which a configuration is steady and meets its SLOs."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from testbed.config.settings import Settings, refuse_changed
from testbed.results.metrics.holding import KEEPING_UP, LOST_REQUESTS, MAX_PRESSURE, slo_name
from testbed.results.metrics.worst_period import worst_five_minutes
from testbed.studies.runs import Result
from testbed.studies.search.probe import Probe, ProbeResult

# A search gives up this far from where it began.
_REACH = 4096
_MISSES_BEFORE_IDLE = 3
_LONGEST_RUN = 400_000
_MAX_MEASURED_GROWTH = 16


class SearchBudget(NamedTuple):
    """How long runs are at first, how much they may lengthen at a time and in all, and the precision sought."""

    requests: int
    growth: int
    most_growth: int
    precision: float

    @classmethod
    def of(cls, backend: str, requests: int | None = None) -> "SearchBudget":
        return cls(requests or 2000, 4, 16, 0.03) if backend == "sim" else cls(requests or 100, 2, 4, 0.1)


@dataclass(frozen=True)
class CapacityBracket:
    """Where the runs of one length and seed go from holding to failing."""

    # Interpolated between the two runs. It is 0 if nothing held.
    rate: float
    below: ProbeResult | None
    # If nothing held, this is the run that came nearest.
    above: ProbeResult
    binds: str

    @property
    def goodput(self) -> float:
        return self.rate * self.below.summary["good_share"] if self.below else 0.0


def find_edge(probe: Probe, guess: float, requests: int, step: float, precision: float) -> CapacityBracket:
    """Widens a bracket from `guess` in growing steps, and narrows it until it is within `precision`."""
    below = above = probe(guess, requests)
    # Latencies far below their limits call for a longer first step up.
    slack = -max((own for name, own in below.pressures.items() if name not in (KEEPING_UP, LOST_REQUESTS)), default=0)
    factor, misses = 1 + (max(step, min(0.12, slack / 3)) if below.holds else step), 0
    while above.holds:
        if above.rate > guess * _REACH:
            return CapacityBracket(above.rate, above, above, "nothing")
        below, above, factor = above, probe(above.rate * factor, requests), min(4, factor**1.6)
    while not below.holds:
        misses += 1
        if misses == _MISSES_BEFORE_IDLE and not (idle := probe.idle(requests)).holds:
            return CapacityBracket(0, None, idle, _worst(idle))
        if below.rate < guess / _REACH:
            return CapacityBracket(0, None, below, _worst(below))
        # An engine that falls behind shows how much it can do.
        keeps_up = 1 - min(0.5, max(0, below.pressures[KEEPING_UP]))
        above, below, factor = below, probe(below.rate * keeps_up / factor, requests), min(4, factor**1.6)
    while above.rate > below.rate * (1 + precision) * 1.001:
        share = min(0.75, max(0.25, _crossing(below, above)[0]))
        middle = probe(below.rate * (above.rate / below.rate) ** share, requests)
        below, above = (middle, above) if middle.holds else (below, middle)
    share, binds = _crossing(below, above)
    return CapacityBracket(below.rate * (above.rate / below.rate) ** share, below, above, binds)


def first_edge(probe: Probe, requests: int, precision: float) -> tuple[CapacityBracket, int]:
    """With no guess to start from. Also returns the length of its runs, which grows until they can warm up."""
    short = max(30, requests // 4)
    if not (guess := 0.7 * probe.saturation_rate(short)):
        return CapacityBracket(0, None, idle := probe.idle(short), _worst(idle)), requests
    edge = find_edge(probe, guess, short, 0.35, max(0.1, precision))
    longest = _LONGEST_RUN if probe.backend_name == "sim" else _MAX_MEASURED_GROWTH * requests
    while edge.below:
        edge = find_edge(probe, edge.rate, requests, 1.5 * precision, 1.5 * precision)
        wanted = min(longest, long_enough(edge.below)) if edge.below else 0
        if wanted <= requests or probe.source.timed:
            break
        requests = min(longest, max(wanted, int(round(1.25 * wanted, -2))))
    return edge, requests


def long_enough(point: ProbeResult) -> int:
    """The requests that a run needs for its warm-up to be no more than the usual share."""
    return math.ceil(point.rate * (point.summary["window"] or {}).get("wanted_s", 0))


def judge(probe: Probe, rate: float, effort: SearchBudget) -> ProbeResult:
    """Lengthens a run that holds until it does so clearly, or fails, or the effort is spent."""
    requests, most = effort.requests, effort.requests * effort.most_growth
    while (point := probe.exactly(rate, requests)).holds and not point.clear and requests < most:
        requests *= effort.growth
    return point


def refuse_fixed_pace(settings: Settings, job: str) -> None:
    names = ("request_rate", "max_concurrency", "duration", "rate_shape", "repeats", "trim")
    refuse_changed(settings, names, f"{job}, which chooses its own runs")


def find_capacity(probe: Probe) -> Result:
    """The fastest run that clearly held, or else the slowest, with the `capacity` in its summary.

    The bounds are the rates of runs whose verdicts are clear. Runs lengthen until those are close together.
    """
    effort = SearchBudget.of(probe.backend_name, probe.settings.num_prompts)
    spread = (1 + effort.precision) / (1 - effort.precision) - 1
    edge, requests = first_edge(probe, effort.requests, effort.precision)
    most = min(requests * effort.most_growth, max(requests, _LONGEST_RUN))
    while edge.below and not probe.source.timed:
        low, high = (probe(edge.rate * (1 + side * effort.precision), requests) for side in (-1, 1))
        if (low.holds and low.clear and high.clear and not high.holds) or requests * effort.growth > most:
            break
        requests *= effort.growth
        edge = find_edge(probe, edge.rate * (1 - effort.precision), requests, spread, spread)
    if edge.below and probe.source.timed:
        edge = find_edge(probe, edge.rate, requests, 0.01, 0.01)
    bounds = (
        [_clear_point(probe, edge, requests, effort.precision, side) for side in (-1, 1)] if edge.below else [None] * 2
    )
    if not probe.kept:
        probe(1.0, requests)
    point, result = probe.kept["best" if edge.below else "slowest"]
    capacity: dict[str, Any] = {
        "rate": edge.rate or None,
        "estimate": edge.rate or None,
        "low": point.rate if edge.below and point.clear else None,
        "high": bounds[1] and bounds[1].rate,
        "binds": edge.binds,
        "reason": None if edge.below else why_infeasible(edge.above),
        "runs": [{"rate": p.rate, "requests": p.requests, "holds": p.holds, "clear": p.clear} for p in probe.points],
    }
    if probe.source.trace and probe.source.timed and edge.below:
        capacity["rate"] = point.rate
        capacity["speed_up"] = point.rate / (probe.source.trace.workload.rate or 1)
        capacity["worst_five_minutes"] = worst_five_minutes(result.records)
    elif edge.below and not capacity["low"]:
        capacity["rate"] = None
        capacity["reason"] = (
            f"No run was long enough to show that it holds. These short ones reach a limit near {edge.rate:.3g} "
            "requests/s, and the capacity may be well under that. Raise --num-prompts."
        )
        result.summary["warnings"].append("The runs were too short to show a capacity. Raise --num-prompts.")
    elif edge.below and not capacity["high"]:
        result.summary["warnings"].append(
            "The runs were too short to bound the capacity on both sides. Raise --num-prompts."
        )
    result.summary["capacity"] = capacity
    return result


def why_infeasible(nearest: ProbeResult) -> str:
    summary = nearest.summary
    if summary["rejected"] or summary["failed"]:
        lost = next(warning for warning in summary["warnings"] if "rejected" in warning or " failed: " in warning)
        if nearest.pressure >= MAX_PRESSURE or not summary["slos"]:
            return str(lost)
    for verdict in summary["slos"]:
        if not verdict["met"] and verdict["value_ms"] and not nearest.overloaded:
            where = f"At {nearest.rate:g} requests/s it" if nearest.rate else "Even an idle engine"
            return f"{where} misses {slo_name(verdict)}: the tightest limit it meets is {verdict['value_ms']:,.1f} ms."
    if nearest.holds:
        return f"At {nearest.rate:g} requests/s, no run was long enough for a clear verdict."
    return f"At {nearest.rate:g} requests/s the backlog keeps growing, so no limit holds for long."


def _clear_point(probe: Probe, edge: CapacityBracket, requests: int, precision: float, side: int) -> ProbeResult | None:
    """The nearest run with a clear verdict below the edge, for a `side` of -1, or above it."""
    candidates = [edge.below if side < 0 else edge.above]
    for distance in (0, 1, 1.7, 3, 5, 8):
        if distance:
            candidates = [probe(edge.rate * (1 + side * precision) ** distance, requests)]
        for point in candidates:
            if point and point.clear and point.holds == (side < 0):
                return point
    return None


def _crossing(below: ProbeResult, above: ProbeResult) -> tuple[float, str]:
    """How far from one run to the other the first limit is crossed, and which it is."""
    shares = {
        name: 0.5 if pressure >= MAX_PRESSURE else -below.pressures[name] / (pressure - below.pressures[name])
        for name, pressure in above.pressures.items()
        if pressure > 0
    }
    growth = above.summary["backlog_growth"]
    if KEEPING_UP in shares and growth and above.summary["window"]:
        # What an engine that falls behind gets done is what it can keep up with.
        shares[KEEPING_UP] = 1 + math.log(max(0.01, 1 - growth["share"])) / math.log(above.rate / below.rate)
    binds = min(shares, key=shares.__getitem__)
    return min(1, max(0, shares[binds])), binds


def _worst(point: ProbeResult) -> str:
    return max(point.pressures, key=point.pressures.__getitem__)
