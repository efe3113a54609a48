"""Runs a load on a back end, at one rate or a sweep of them, and stores the results."""

import math
import platform
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

import testbed
from testbed.config.settings import Settings
from testbed.cost.pricing import with_profiled_model
from testbed.errors import InputError
from testbed.policy.registry import Policies
from testbed.results import store
from testbed.results.records import collect
from testbed.results.run import Run
from testbed.results.slo import parse_slos
from testbed.results.summary import summarize
from testbed.studies.backends import Backend, Measured, Simulated
from testbed.studies.explain import Explainer
from testbed.studies.trust import assess
from testbed.workload.client import Client
from testbed.workload.source import LoadSource

# Hears what is being done, how much of it is done, and of how much.
Reporter = Callable[[str, int, int], None]


def run_sweep(command: str, settings: Settings, report: Reporter | None = None, explain: bool = False) -> Iterator[Run]:
    """One run for each rate. All input is checked before the first starts."""
    parse_slos(settings.slo)
    Policies.of(settings)
    source = LoadSource(with_profiled_model(settings))
    rates = settings.request_rate or (None,)
    if settings.burstiness != 1 and not any(rate and rate < math.inf for rate in rates):
        raise InputError("--burstiness shapes the gaps between arrivals, so it needs a finite --request-rate.")
    if settings.request_rate:
        source.workload(min(settings.request_rate), settings.seed)
    backend = Simulated(settings) if command == "sim" else Measured(settings)
    explainer = Explainer(backend.pricing) if explain and isinstance(backend, Simulated) else None
    if settings.out:
        store.prepare(Path(settings.out))
    for rate in rates:
        yield run_once(backend, source, source.settings, rate, report, explainer)


def run_once(
    backend: Backend,
    source: LoadSource,
    settings: Settings,
    rate: float | None,
    report: Reporter | None = None,
    explainer: Explainer | None = None,
) -> Run:
    """`settings` are those that the back end was made from, with the run's own seed, length and folder."""
    slos = parse_slos(settings.slo)
    workload = source.workload(rate, settings.seed, settings.num_prompts)
    client = Client(workload, settings.max_concurrency)
    label = "Requests" if rate is None else f"Requests at {rate:g}/s"
    logs = backend.serve(client, report and (lambda done: report(label, done, len(workload))))
    sent_ns = np.frombuffer(client.sent_ns, dtype=np.int64)
    records = collect(logs, sent_ns if client.closed_loop else workload.arrival_ns, sent_ns, slos)
    del logs
    config = backend.config
    summary = summarize(records, slos, closed_loop=client.closed_loop, max_model_len=config.max_model_len)
    summary = {
        "backend": backend.name,
        "request_rate": None if rate == math.inf else rate or workload.rate,
        **summary,
        "num_blocks": config.num_blocks,
        "kv_bytes_per_token": backend.kv_bytes_per_token,
        "warnings": [*backend.warnings, *source.warnings, *summary["warnings"]],
    }
    profile = None
    if isinstance(backend, Simulated):
        trust, warnings = assess(backend.pricing, settings, records, summary)
        summary |= trust | {"warnings": summary["warnings"] + warnings}
        profile = backend.pricing.profile
    if explainer:
        summary["explain"] = explainer.explain(records.steps)
    paths = {name: getattr(settings, name) for name in ("model", "gpu", "trace", "profile")}
    repeat = settings.but(
        request_rate=() if rate is None else (rate,),
        burstiness=1.0 if rate == math.inf else settings.burstiness,
        num_prompts=len(workload),
        **{name: str(Path(path).resolve()) for name, path in paths.items() if _is_path(name, path)},
    )
    info = {
        "backend": backend.name,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": settings.seed,
        "config": repeat.as_config(backend.name),
        "engine": asdict(config),
        "hardware": backend.hardware,
        "versions": _versions(),
        "trace_sha256": workload.sha256,
        "profile": profile.model_dump(mode="json") if profile else None,
        "summary": summary,
    }
    return store.make_run(info, records, Path(settings.out) if settings.out else None)


def _is_path(setting: str, value: str | None) -> bool:
    """A folder that happens to have a GPU's name does not describe it."""
    return value is not None and (Path(value).is_file() if setting == "gpu" else Path(value).exists())


def _versions() -> dict[str, str]:
    loaded = (sys.modules.get(name) for name in ("numpy", "torch", "transformers", "triton", "numba"))
    versions = {module.__name__: str(module.__version__) for module in loaded if module}
    return {"testbed": testbed.__version__, "python": platform.python_version(), **versions}
