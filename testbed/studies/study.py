"""A study: every arm of a grid, at every rate, on every seed."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from testbed.config.settings import Settings
from testbed.cost.pricing import with_profiled_model
from testbed.errors import InputError
from testbed.results import store
from testbed.results.repeats import over_repeats
from testbed.results.run import Run
from testbed.studies.backends import Backend, Measured
from testbed.studies.explain import Explainer
from testbed.studies.grid import Arm
from testbed.studies.runs import Reporter, run_once
from testbed.studies.simulated import Simulated
from testbed.workload.source import LoadSource, TraceCache


def run_study(
    command: str, arms: Sequence[Arm], report: Reporter | None = None, explain: bool = False
) -> Iterator[Run]:
    """All input is checked before the first run starts, but for what only loading a real model shows.

    Repeat i of every arm has the seed `--seed` + i, and so the same requests.
    """
    traces: TraceCache = {}
    prepared = [_prepare(command, arm, traces, explain) for arm in arms]
    if out := arms[0].settings.out:
        store.prepare(Path(out))
    baselines: dict[float | None, list[dict[str, Any]]] = {}
    for arm, (source, simulated) in zip(arms, prepared, strict=True):
        settings = source.settings
        backend: Backend = simulated or Measured(settings)
        explainer = Explainer(simulated) if explain and simulated else None
        for rate in settings.request_rate or (None,):
            done: list[dict[str, Any]] = []
            annotate = partial(_annotate, arm, done, baselines.get(rate))
            for seed in range(settings.seed, settings.seed + settings.repeats):
                yield run_once(backend, source, settings.but(seed=seed), rate, report, explainer, annotate)
            baselines.setdefault(rate, done)
        # The next arm's engine needs this one's memory.
        del backend


def _prepare(command: str, arm: Arm, traces: TraceCache, explain: bool) -> tuple[LoadSource, Simulated | None]:
    try:
        source = LoadSource(with_profiled_model(arm.settings), traces)
        _check_rates(source, source.settings)
        if command == "real":
            from testbed.real.engine import choices_for_engine

            choices_for_engine(source.settings)
            return source, None
        simulated = Simulated(source.settings)
        if explain:
            Explainer(simulated)
        return source, simulated
    except InputError as error:
        if not arm.label:
            raise
        raise InputError(f"With {' '.join(f'{key}={value}' for key, value in arm.label.items())}: {error}") from None


def _check_rates(source: LoadSource, settings: Settings) -> None:
    rates = settings.request_rate
    source.check_rate(min(rates, default=None))
    if settings.duration and math.inf in rates:
        source.check_rate(math.inf)
    if len(rates) > 1:
        source.workload(max(rates) if settings.duration else min(rates), settings.seed)


def _annotate(
    arm: Arm, done: list[dict[str, Any]], baseline: list[dict[str, Any]] | None, summary: dict[str, Any]
) -> None:
    """The last repeat gets the figures over all of them."""
    summary["grid"] = arm.label
    done.append(summary)
    if len(done) == arm.settings.repeats > 1:
        summary["repeats"] = over_repeats(done, baseline)
        if len({(each["duration"], each["mean_e2el_ms"]) for each in done}) == 1:
            summary["warnings"].append("Every repeat gave the same result: nothing in this load is random.")
