"""The jobs of a plan: how fast a kind of replica can be, how many it takes, and whether that many hold."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from testbed.config.groups.cluster import MAX_REPLICAS
from testbed.config.groups.load import MAX_REQUESTS
from testbed.config.settings import Settings, parse_settings
from testbed.config.slo import parse_slos
from testbed.errors import InputError
from testbed.results.metrics.holding import KEEPING_UP
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.search.capacity import SearchBudget, find_edge, judge, why_infeasible
from testbed.studies.search.journal import Journal
from testbed.studies.search.probe import Probe, ProbeResult
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.holdout import Holdout
from testbed.studies.tuning.search import TrialSearch
from testbed.studies.tuning.space import Space
from testbed.studies.tuning.trials import Job, statistics_of, tightest_of
from testbed.studies.tuning.tuner import without_search
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

Json = dict[str, Any]
_SCREENING_REQUESTS = 800
_TUNING_REQUESTS = 1200
_TUNING_TRIALS = 7
_TUNING_PRECISION = 0.06
_SIZING_REQUESTS = 4000
_CONFIRMING_TIMES = 3
_CONFIRMING_GROWTH = 2
# Of the length at which the warm-up would be its usual share.
_SIZING_LENGTH = 0.7
# A larger fleet is simulated as one of several equal cells, each with its share of the load.
_MAX_IN_A_CELL = 32
# One run can be lucky, so a fleet is sized for this much more than it is asked to serve.
_SIZING_MARGIN = 1.02
_FAR_BELOW = math.log(0.6)


class SizingJob(NamedTuple):
    # A layout's values.
    values: Json
    rate: float
    # What an earlier job found.
    fleet: Json | None = None
    # For the error band: by how much the rate and the latencies are multiplied.
    factors: dict[str, float] | None = None


class _WithoutPauses(LoadSource):
    """A replica idles through a conversation's pauses, so a burst that had them would understate its rate."""

    def workload(self, rate: float | None, seed: int, count: int | None = None) -> Workload:
        workload = super().workload(rate, seed, count)
        if workload.pause_ns is None:
            return workload
        return replace(workload, pause_ns=np.minimum(workload.pause_ns, 0))


def screen(question: SizingJob) -> Json:
    settings = without_search(parse_settings("plan", question.values))
    probe = Probe("sim", settings)
    probe.source = _WithoutPauses(settings)
    rate = probe.saturation_rate(_SCREENING_REQUESTS)
    backend = cast(SimBackend, probe.backend)
    return {
        "most_rate": rate,
        "gpus": backend.hardware["count"],
        "usd_per_hour": backend.usd_per_hour,
        "sent": probe.sent,
    }


def size_combined(question: SizingJob) -> Json:
    """Tunes one replica, and finds the fewest that serve the rate."""
    best, defaults, sent = _tuned(question.values, _TUNING_TRIALS)
    trace = Holdout.of(parse_settings("plan", question.values), split=False)
    timed = bool(trace and trace.timed)
    # Slowing a trace down does not break up its bursts, which may take several replicas at any rate.
    if best["state"] != "complete" and not (timed and best.get("even_idle") is False):
        facts = {"tightest": best.get("tightest"), "violation": best.get("violation", 1e6)}
        return facts | {"reason": best.get("reason") or best["error"], "sent": sent}
    rate_each = best.get("request_rate", 0)
    estimate = question.rate / rate_each if rate_each else 2
    cells = 1 if timed else math.ceil(estimate / _MAX_IN_A_CELL)
    requests = int(max(_SIZING_REQUESTS, round(_SIZING_LENGTH * best.get("warm_up_s", 0) * question.rate / cells, -2)))
    if not timed and requests * _CONFIRMING_TIMES * _CONFIRMING_GROWTH > MAX_REQUESTS:
        raise InputError(
            f"This load takes so long to warm up that a run would need over {MAX_REQUESTS:,} requests. "
            "Lower --think-time, --turns or --request-rate."
        )
    fleet = {
        "tuned": best["values"],
        "equally_good_defaults": defaults and defaults["values"],
        "rate_each": rate_each,
        "cells": cells,
        "requests": trace.covering_run(requests) if trace else requests,
        "selection": trace.whole if trace else {},
        "prefill": 0,
        "replicas": min(_MAX_IN_A_CELL, math.ceil(estimate / cells)),
    }
    cell = Cell(question._replace(fleet=fleet))
    replicas = fewest(lambda count: cell.suffices(0, count), fleet["replicas"], MAX_REPLICAS // 4 if timed else 0)
    if replicas is None:
        return {
            "reason": why_infeasible(cell.last),
            "tightest": tightest_of(cell.last),
            "violation": cell.last.pressure,
            "sent": sent + cell.sent,
        }
    return fleet | {"replicas": replicas, "sent": sent + cell.sent}


def size_disaggregated(question: SizingJob) -> Json:
    """Starts from the combined fleet of the same replicas. The prefill side is tuned by itself."""
    combined = question.fleet or {}
    slos = [
        str(slo) for slo in parse_slos(parse_settings("plan", question.values).slo) if slo.metric in ("ttft", "e2e")
    ]
    best, defaults, sent = _tuned(question.values | {"max_tokens": 1, "slo": slos}, 3)
    best = defaults or best
    if best["state"] != "complete":
        return {"reason": best.get("reason") or best["error"], "sent": sent}
    fleet = combined | {"prefill_tuned": best["values"]}
    cell = Cell(question._replace(fleet=fleet))
    least = math.ceil(question.rate / fleet["cells"] / best["request_rate"])
    # Past this it costs over half as much again as the combined fleet.
    most = math.ceil(1.5 * combined["replicas"]) + 1
    for prefill in sorted({least, least + 1, math.ceil(1.3 * least)}):
        if prefill < most and cell.suffices(prefill, most - prefill):
            start = min(most - prefill, max(1, combined["replicas"] - prefill))
            decode = fewest(partial(cell.suffices, prefill), start) or most - prefill
            return fleet | {"prefill": prefill, "replicas": decode, "sent": sent + cell.sent}
    return {"reason": "It would cost much more than combined replicas.", "sent": sent + cell.sent}


def confirm(question: SizingJob) -> Json:
    """On a fresh seed, with runs that lengthen until they are clear: the fewest that hold.

    A fleet that fails for the first time comes back one larger and unconfirmed, since another may now be cheaper.
    """
    fleet = question.fleet or {}
    cell = Cell(question, seed_offset=1)
    effort = SearchBudget(_CONFIRMING_TIMES * fleet["requests"], _CONFIRMING_GROWTH, _CONFIRMING_GROWTH, 0)
    points: dict[int, ProbeResult] = {}

    def holds(count: int) -> bool:
        probe = cell.probe(cell.prefill_for(count), count)
        point = points[count] = judge(probe, cell.rate * (1 if probe.source.timed else _SIZING_MARGIN), effort)
        # A percentile too high for any run to pin down passes if it is far below its limit.
        far_below = all(own < _FAR_BELOW for name, own in point.pressures.items() if name != KEEPING_UP)
        return point.holds and (point.clear or (far_below and point.summary["steady"] is True))

    sized = fleet["replicas"]
    if "too_few" not in fleet and not holds(sized):
        grown = {"replicas": sized + 1, "prefill": cell.prefill_for(sized + 1), "too_few": sized}
        return fleet | grown | {"sent": cell.sent}
    if (replicas := fewest(holds, sized, too_few=fleet.get("too_few", 0))) is None:
        return {
            "reason": why_infeasible(points[max(points)]),
            "tightest": tightest_of(points[max(points)]),
            "violation": 0,
            "sent": cell.sent,
        }
    prefill = cell.prefill_for(replicas)
    return fleet | {
        "prefill": prefill,
        "replicas": replicas,
        "confirmed": True,
        "checked_rate": points[replicas].rate * fleet["cells"],
        "good_share": points[replicas].summary["good_share"],
        "statistics": statistics_of(points[replicas]),
        "summary": points[replicas].summary,
        "sent": cell.sent,
    }


def one_fewer(question: SizingJob) -> Json:
    """On the requests that confirmed the fleet."""
    fleet, cell = question.fleet or {}, Cell(question, seed_offset=1)
    probe = cell.probe(cell.prefill_for(fleet["replicas"] - 1), fleet["replicas"] - 1)
    point = probe.exactly(cell.rate, _CONFIRMING_TIMES * fleet["requests"])
    return {"holds": point.holds, "clear": point.clear, "statistics": statistics_of(point), "sent": cell.sent}


def estimate_headroom(question: SizingJob) -> Json:
    fleet, cell = question.fleet or {}, Cell(question)
    probe = cell.probe(fleet["prefill"], fleet["replicas"])
    guess = max(cell.rate, fleet["replicas"] * fleet["rate_each"] * (not fleet["prefill"]))
    if "too_few" in fleet:
        guess = cell.rate * fleet["replicas"] / fleet["too_few"]
    times, precision = (2, 0.06) if fleet.get("best") else (1, 0.15)
    edge = find_edge(probe, guess, times * fleet["requests"], precision, precision)
    return {"headroom": max(0.0, edge.rate / cell.rate - 1), "binds": edge.binds, "sent": cell.sent}


def at_defaults(question: SizingJob) -> Json:
    fleet, cell = question.fleet or {}, Cell(question)
    point = cell.probe(fleet["prefill"], fleet["replicas"]).exactly(cell.rate, fleet["requests"])
    return {"holds": point.holds, "good_share": point.summary["good_share"], "sent": cell.sent}


def resize(question: SizingJob) -> Json:
    """Steps that are slower by some factor are the same as that much more load, under limits that much tighter."""
    fleet, factors = question.fleet or {}, question.factors or {}
    cell = Cell(question._replace(rate=question.rate * factors[""]))
    # The SLOs are out of reach if even an idle engine misses them.
    if factors[""] > 1 and not cell.probe(cell.prefill_for(1), 1).idle(_SCREENING_REQUESTS).holds:
        return {"replicas": None, "sent": cell.sent}
    start, too_few = max(1, round(fleet["replicas"] * factors[""])), (fleet["replicas"] - 1) * (factors[""] > 1)
    replicas = fewest(lambda count: cell.suffices(cell.prefill_for(count), count), start, too_few=too_few)
    return {"replicas": replicas, "prefill": replicas and cell.prefill_for(replicas), "sent": cell.sent}


def fleet_settings(values: Json, fleet: Json, prefill: int, replicas: int) -> Settings:
    """Without `prefill` replicas, the others are combined ones."""
    settings = without_search(parse_settings("plan", values | fleet["tuned"]))
    if not prefill:
        return settings.replace(replicas=replicas)
    sides = {"prefill_replicas": prefill, "decode_replicas": replicas, "prefill_config": fleet["prefill_tuned"] or None}
    return settings.replace(**sides).replace(**fleet.get("link", {}))


class Cell:
    """One fleet at any size."""

    def __init__(self, question: SizingJob, seed_offset: int = 0) -> None:
        self._question = question
        self._fleet = question.fleet or {}
        self._seed_offset = seed_offset
        self._probes: dict[tuple[int, int], Probe] = {}
        self.rate = question.rate / self._fleet["cells"]

    @property
    def sent(self) -> int:
        return sum(probe.sent for probe in self._probes.values())

    def prefill_for(self, replicas: int) -> int:
        """In the fleet's own proportion."""
        return math.ceil(self._fleet["prefill"] * replicas / self._fleet["replicas"])

    def probe(self, prefill: int, replicas: int) -> Probe:
        if (prefill, replicas) not in self._probes:
            settings = fleet_settings(self._question.values, self._fleet, prefill, replicas)
            settings = settings.replace(seed=settings.seed + self._seed_offset, **self._fleet["selection"])
            self._probes[prefill, replicas] = Probe("sim", settings, self._question.factors or {})
        return self._probes[prefill, replicas]

    def suffices(self, prefill: int, replicas: int) -> bool:
        probe = self.probe(prefill, replicas)
        self.last = (
            probe.exactly(self.rate, 0)
            if probe.source.timed
            else probe(self.rate * _SIZING_MARGIN, self._fleet["requests"])
        )
        return self.last.holds


def fewest(suffices: Callable[[int], bool], start: int, most: int = 0, too_few: int = 0) -> int | None:
    """The least count above `too_few` that suffices, if more always do. It is None past `most`, or 4 x `start`."""
    high, step = start, 1
    if suffices(start):
        while high - step > too_few and suffices(high - step):
            high, step = high - step, start - high + step
        low = max(too_few, high - step)
    else:
        low = start
        while not suffices(high := low + step):
            low, step = high, 2 * step
            if low > (most or 4 * start + 4):
                return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def _tuned(values: Json, trials: int) -> tuple[Json, Json | None, int]:
    """Makes a short search on one replica.

    Returns its best trial, the defaults' trial if the best beat it only by noise, and the requests that it took.
    """
    space, journal = Space(values, "plan"), Journal()
    settings = without_search(space.defaults)
    settings = (
        settings.replace(num_prompts=min(settings.num_prompts or math.inf, 2 * _TUNING_REQUESTS))
        if settings.trace
        else settings
    )
    search = TrialSearch(space, Goal(), journal, Job("sim", settings, _TUNING_REQUESTS, _TUNING_PRECISION))
    search.run(trials, 3, lambda _: None, in_turn=True)
    best, defaults = search.ranked[0], search.trials[0]
    comparable = best is not defaults and best["state"] == defaults["state"] == "complete"
    within_noise = comparable and best["request_goodput"] < defaults["request_goodput"] * (1 + _TUNING_PRECISION)
    return best, defaults if within_noise else None, journal.requests
