"""A study: every arm of a grid, at every rate, on every seed."""

import gc
import math
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Any

from testbed.config.grid import GridPoint
from testbed.config.groups.load import DEFAULT_NUM_PROMPTS, MAX_REQUESTS
from testbed.config.settings import Settings
from testbed.config.units import NS_PER_S, delay_ns
from testbed.cost.pricing import with_profile_defaults
from testbed.errors import InputError
from testbed.results.metrics.repeats import over_repeats
from testbed.results.run import Run
from testbed.results.storage import store
from testbed.studies.backends.base import check_measurable
from testbed.studies.backends.explain import Explainer
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.runs import Reporter, Result, perform
from testbed.studies.search.capacity import find_capacity, refuse_fixed_pace
from testbed.studies.search.probe import Interrupted, Probe
from testbed.studies.search.workers import workers
from testbed.workload.source import LoadSource

# Fewer simulated requests than this take less time than starting workers, and more in one run too much memory.
_WORTH_WORKERS = 40_000
_MAX_IN_A_WORKER = 200_000
_IDENTICAL_REPEATS = "Every repeat gave the same result, so they are one sample: nothing in this load is random."
Job = tuple[Settings, float | None]


def run_study(
    command: str, arms: Sequence[GridPoint], report: Reporter | None = None, explain: bool = False
) -> Iterator[Run]:
    """All input is checked before the first run starts, but for what only loading a real model shows.

    Repeat i of every arm has the seed `--seed` + i, and so the same requests. Measured arms and rates take turns, one
    repeat at a time, so that a machine's drift is not taken for a difference between them.
    """
    sources = [_prepare(command, arm, explain) for arm in arms]
    first = arms[0].settings
    if first.out:
        store.prepare(Path(first.out))
    rates = first.request_rate or (None,)
    # Each run is the index of its arm, of its rate and of its repeat.
    order = list(product(range(len(arms)), range(len(rates)), range(first.repeats)))
    if command == "real":
        order.sort(key=lambda place: place[2])
    jobs = [
        (sources[arm].settings.replace(seed=sources[arm].settings.seed + repeat), rates[rate])
        for arm, rate, repeat in order
    ]
    results = _simulate_all(jobs, sources, report, explain) if command == "sim" else _measure_all(jobs, report)
    summaries: dict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
    with closing(results):
        for (arm, rate, _), result in zip(order, results, strict=True):
            summary = result.summary
            summary["grid"] = arms[arm].label
            repeats = summaries[arm, rate]
            repeats.append(summary)
            if len(repeats) == first.repeats > 1 and not summary["partial"]:
                summary["repeats"] = over_repeats(repeats, summaries[0, rate] if arm else None)
                if len({(each["duration"], each["mean_e2el_ms"]) for each in repeats}) == 1:
                    summary["warnings"].append(_IDENTICAL_REPEATS)
            yield result.stored(first.out)
            if summary["partial"]:
                return


def _simulate_all(
    jobs: list[Job], sources: list[LoadSource], report: Reporter | None, explain: bool
) -> Generator[Result, None, None]:
    longest = max(map(_length, sources))
    worth_it = len(jobs) > 1 and longest * len(jobs) >= _WORTH_WORKERS and longest <= _MAX_IN_A_WORKER
    address = jobs[0][0].ray_address
    with workers(len(jobs) if worth_it else 1, address) as pool:
        shared_out = bool(worth_it or address)
        for done, result in enumerate(pool.map(partial(_simulate, None if shared_out else report, explain), jobs), 1):
            if report and shared_out:
                report("Runs", done, len(jobs))
            yield result


def _simulate(report: Reporter | None, explain: bool, job: Job) -> Result:
    settings, rate = job
    probe = Probe("sim", settings, report=report, keeps=True)
    result = _run(probe, settings, rate, report)
    if explain and isinstance(probe.backend, SimBackend):
        result.summary["explain"] = Explainer(probe.backend).explain(result.records.steps)
    return result


def _run(probe: Probe, settings: Settings, rate: float | None, report: Reporter | None) -> Result:
    if settings.find_capacity:
        # A probe remembers its runs, and may have made them on another seed.
        return find_capacity(probe.reseeded(settings.seed - probe.settings.seed))
    return perform(probe.backend, probe.source, settings, rate, report)


def _measure_all(jobs: list[Job], report: Reporter | None) -> Generator[Result, None, None]:
    """One engine is in memory at a time, and serves all the jobs in a row that have its settings."""
    for _, own in groupby(jobs, lambda job: job[0].replace(seed=0)):
        (settings, _), *_ = of_one_engine = list(own)
        with closing(Probe("real", settings, report=report, keeps=True)) as probe:
            for settings, rate in of_one_engine:
                try:
                    yield _run(probe, settings, rate, report)
                except Interrupted as interruption:
                    yield interruption.result
        # The next engine needs this one's memory.
        del probe
        gc.collect()


def _length(source: LoadSource) -> int:
    """Roughly."""
    settings = source.settings
    if settings.find_capacity:
        return _MAX_IN_A_WORKER
    if settings.duration and settings.request_rate:
        return round(min(MAX_REQUESTS, max(settings.request_rate) * delay_ns(settings.duration) / NS_PER_S))
    return len(source.trace.workload) if source.trace else settings.num_prompts or DEFAULT_NUM_PROMPTS


def _prepare(command: str, arm: GridPoint, explain: bool) -> LoadSource:
    try:
        source = LoadSource(with_profile_defaults(arm.settings)).with_recorded_concurrency()
        _check_rates(source, source.settings)
        if command == "real":
            check_measurable(source.settings)
        elif (simulated := SimBackend(source.settings)) and explain:
            Explainer(simulated)
        return source
    except InputError as error:
        if not arm.label:
            raise
        raise InputError(f"With {' '.join(f'{key}={value}' for key, value in arm.label.items())}: {error}") from None


def _check_rates(source: LoadSource, settings: Settings) -> None:
    rates = settings.request_rate
    if settings.find_capacity:
        refuse_fixed_pace(settings, "--find-capacity")
        source.workload(1.0, 0)
        return
    source.check_rate(min(rates, default=None))
    if math.inf in rates and (settings.duration or settings.trim):
        source.check_rate(math.inf)
    if len(rates) > 1 or (rates and _length(source) >= MAX_REQUESTS):
        source.workload(max(rates) if settings.duration else min(rates), settings.seed)
