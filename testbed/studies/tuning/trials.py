"""The jobs of a search. Each runs by itself, on any worker, and gives plain JSON."""

import math
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from testbed.config.settings import Settings
from testbed.errors import InputError, PolicyError
from testbed.results.metrics.holding import KEEPING_UP, slo_name
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.search.capacity import CapacityBracket, SearchBudget, find_edge, first_edge, judge, why_infeasible
from testbed.studies.search.probe import Probe, ProbeResult

Json = dict[str, Any]
AnyJob = TypeVar("AnyJob", bound="Job | RateCheck")
# Near capacity a latency grows with about this power of the rate. It only orders trials that were pruned.
_STEEPNESS = 4
_MAX_TRIES = 8
# An engine that falls behind keeps up with some lower rate, whereas a limit may be missed at every rate.
_MAX_TRIES_IF_OVERLOADED = 16
# A measured run is seldom long enough to be clear, and a machine's speed drifts. So advice must hold on a machine
# that is slower by this share: runs on this many seeds must be that far within every limit, and the advice is
# that far below their rate.
_MEASURED_SEEDS = 3
_MEASURED_SLACK = 0.2
# One stall of the machine can fail the run at the advised rate, though higher rates have held.
_LAST_RUN_TRIES = 4


class Job(NamedTuple):
    backend: str
    settings: Settings
    requests: int
    precision: float
    # A rate to start from, for each of `unit`: gpus, usd_per_hour, or nothing.
    guess: float | None = None
    unit: str | None = None
    # Whether to stop if the configuration fails at that rate.
    prunes: bool = False
    # A rate at which to take the latencies, in place of its capacity.
    rate: float | None = None
    # It is no faster to serve less than this.
    least_model_len: int = 0


class RateCheck(NamedTuple):
    backend: str
    settings: Settings
    rate: float
    effort: SearchBudget
    # The share by which to lower the rate after each failure. With 0 it is tried once.
    back_off: float = 0
    # Whether advice rests on it, and not just a comparison.
    final: bool = True


def reporting_faults(job_function: Callable[[AnyJob, Probe], Json]) -> Callable[[AnyJob], Json]:
    """A configuration that is refused, or that breaks the engine, is a result like any other."""

    @wraps(job_function)
    def run(job: AnyJob) -> Json:
        faults = (InputError, PolicyError) if job.backend == "sim" else (InputError, RuntimeError, MemoryError)
        facts: Json = {}
        try:
            with closing(Probe(job.backend, job.settings)) as probe:
                facts["engine"] = probe.backend.limits
                return facts | job_function(job, probe) | {"sent": probe.sent}
        except faults as error:
            return facts | {
                "state": "failed",
                "error": str(error) or repr(error),
                "bad_input": isinstance(error, InputError),
            }

    return run


@reporting_faults
def try_settings(job: Job, probe: Probe) -> Json:
    """`state` is complete, pruned, infeasible or failed."""
    backend = probe.backend
    facts = {
        "gpus": backend.hardware["count"],
        "usd_per_hour": backend.usd_per_hour if isinstance(backend, SimBackend) else None,
        "requests": job.requests,
    }
    if backend.limits.get("max_model_len", math.inf) < job.least_model_len:
        raise InputError("These settings would turn requests away or cut them short, not serve them faster.")
    if job.guess is None:
        edge, facts["requests"] = first_edge(probe, job.requests, job.precision)
    else:
        guess = job.guess * (facts[job.unit] if job.unit else 1)
        if job.prunes and not (point := probe(guess, job.requests)).holds:
            slowed = max(point.pressure / _STEEPNESS, point.pressures[KEEPING_UP])
            return facts | {"state": "pruned", "request_rate": guess * math.exp(-slowed), "violation": 0}
        edge = find_edge(
            probe, guess if job.prunes else guess / (1 + job.precision / 2), job.requests, job.precision, job.precision
        )
    return facts | _at_edge(edge, probe.exactly(job.rate, facts["requests"]) if job.rate and edge.below else None)


def _at_edge(edge: CapacityBracket, at_rate: ProbeResult | None) -> Json:
    if edge.below is None:
        facts = {
            "reason": why_infeasible(edge.above),
            "tightest": tightest_of(edge.above),
            "binds": edge.binds,
            "even_idle": not edge.above.rate,
        }
        return facts | {"state": "infeasible", "violation": edge.above.pressure}
    summary = (at_rate or edge.below).summary
    return {
        "state": "complete",
        "request_rate": edge.rate,
        "request_goodput": edge.goodput,
        "binds": edge.binds,
        "violation": 0,
        "peak_running": edge.above.summary["peak_running"],
        "warm_up_s": (edge.below.summary["window"] or {}).get("wanted_s", 0),
        "tokens_each": (summary["total_input_tokens"] + summary["total_output_tokens"]) / max(1, summary["completed"]),
        "latencies": {key: value for key, value in summary.items() if key.endswith("_ms")},
    }


@reporting_faults
def check_rate(job: RateCheck, probe: Probe) -> Json:
    """Backs off until a run holds clearly, or if it is measured, until several hold with slack. The last is stored."""
    rate, effort = job.rate, job.effort
    several = job.backend == "real" and job.final
    probes = [probe, *(probe.reseeded(n) for n in range(1, _MEASURED_SEEDS) if several)]
    for tries in range(1, _MAX_TRIES_IF_OVERLOADED + 1):
        for last in probes:
            point = judge(last, rate, effort)
            slack = -max(own for name, own in point.pressures.items() if name != KEEPING_UP)
            safe = point.holds and (point.clear if job.backend == "sim" else slack >= _MEASURED_SLACK)
            if not (safe if job.back_off else point.holds):
                break
        if safe or not job.back_off or (tries >= _MAX_TRIES and not point.overloaded):
            break
        rate = lowered(rate, job.back_off)
    if several and safe and job.back_off:
        point = _last_run(job, last := probe, lowered(rate, _MEASURED_SLACK))
    probe.sent = sum(own.sent for own in probes)
    run = last.last.stored(job.settings.out)
    return {
        "state": "complete",
        "holds": point.holds,
        "clear": point.clear,
        "pressure": point.pressure,
        "request_rate": point.rate,
        "request_goodput": point.goodput,
        "statistics": statistics_of(point),
        "tightest": tightest_of(point),
        "reason": None if point.holds else why_infeasible(point),
        "run": {"info": run.info, "run_dir": run.summary["run_dir"]},
        "store_error": run.store_error,
    }


def _last_run(job: RateCheck, probe: Probe, rate: float) -> ProbeResult:
    for _ in range(_LAST_RUN_TRIES):
        if (point := judge(probe, rate, job.effort)).holds:
            break
        rate = lowered(rate, job.back_off)
    return point


def lowered(rate: float, share: float) -> float:
    return float(f"{rate * (1 - share):.3g}")


def tightest_of(point: ProbeResult) -> Json | None:
    return None if point.overloaded else statistics_of(point)


def statistics_of(point: ProbeResult) -> Json:
    return {slo_name(verdict): verdict["value_ms"] for verdict in point.summary["slos"]}
