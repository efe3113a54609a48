"""Runs a load on a back end, and stores the result."""

import math
import platform
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import testbed
from testbed.config.settings import Settings
from testbed.config.slo import parse_slos
from testbed.policy.loading import file_of
from testbed.results import store
from testbed.results.records import collect
from testbed.results.run import Run
from testbed.results.summary import summarize
from testbed.studies.backends import Backend, asked_of
from testbed.studies.explain import Explainer
from testbed.studies.simulated import Simulated
from testbed.studies.trust import assess
from testbed.workload.client import Client
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

# Hears what is being done, how much of it is done, and of how much.
Reporter = Callable[[str, int, int], None]
_READS = {"priority": "priorities", "tenant": "tenants", "session": "conversations"}


def run_once(
    backend: Backend,
    source: LoadSource,
    settings: Settings,
    rate: float | None,
    report: Reporter | None = None,
    explainer: Explainer | None = None,
    annotate: Callable[[dict[str, Any]], None] | None = None,
) -> Run:
    """`settings` are those that the back end was made from, with the run's own seed, length and folder.

    `annotate` may add to the summary before it is stored.
    """
    workload = source.workload(rate, settings.seed, settings.num_prompts)
    client = Client(workload, settings.max_concurrency)
    label = "Requests" if rate is None else f"Requests at {rate:g}/s"
    served = backend.serve(client, settings.seed, report and (lambda done: report(label, done, len(workload))))
    own_slos = {tenant.name: tenant.slos for tenant in source.tenants}
    tenants = [(name, own_slos.get(name, ())) for name in workload.tenant_names]
    asked = replace(asked_of(client), slos=parse_slos(settings.slo), tenants=tenants)
    records = collect(served.logs, asked, served.periods)
    served.logs.clear()
    config = backend.config
    stationary = not client.closed_loop and settings.rate_shape == "flat"
    summary = summarize(records, stationary=stationary, max_model_len=config.max_model_len)
    warnings = [*backend.warnings, *source.warnings, *_unread(backend, workload), *served.warnings]
    summary = {
        "backend": backend.name,
        "request_rate": None if rate == math.inf else rate or workload.rate,
        "seed": settings.seed,
        **summary,
        **served.figures,
        "num_blocks": config.num_blocks,
        "kv_bytes_per_token": backend.kv_bytes_per_token,
        "warnings": warnings + summary["warnings"],
    }
    info: dict[str, Any] = {
        "backend": backend.name,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": settings.seed,
        "config": _to_repeat(settings, rate, len(workload)).as_config(backend.name),
        "engine": asdict(config),
        "policies": {kind: choice.as_json() for kind, choice in backend.choices.items()},
        "hardware": backend.hardware,
        "versions": _versions(),
        "trace_sha256": workload.sha256,
        "profile": None,
    }
    if isinstance(backend, Simulated):
        trust, warnings = assess(backend, settings, records, summary)
        summary |= _token_prices(summary) | trust | {"warnings": summary["warnings"] + warnings}
        info["pools"] = [pool.as_json() for pool in backend.pools]
        info["profile"] = backend.pricing.profile.model_dump(mode="json") if backend.pricing.profile else None
    if explainer:
        summary["explain"] = explainer.explain(records.steps)
    if annotate:
        annotate(summary)
    return store.make_run(info | {"summary": summary}, records, Path(settings.out) if settings.out else None)


def _unread(backend: Backend, workload: Workload) -> list[str]:
    return [
        f"--{kind} {choice.name} goes by {_READS[column]}, and this load has none."
        for kind, choice in backend.choices.items()
        if (column := choice.trait("reads")) in _READS and getattr(workload, column) is None
    ]


def _token_prices(summary: dict[str, Any]) -> dict[str, float | None]:
    cost, output = summary["cost_usd"], summary["total_output_tokens"]
    counts = {"usd_per_million_tokens": summary["total_input_tokens"] + output, "usd_per_million_output_tokens": output}
    return {key: 1e6 * cost / count if count and cost is not None else None for key, count in counts.items()}


def _to_repeat(settings: Settings, rate: float | None, requests: int) -> Settings:
    """Settings that give this one run again, from any folder."""
    paths = {name: getattr(settings, name) for name in ("model", "gpu", "trace", "profile", "tokenizer")}
    changes: dict[str, Any] = {name: str(Path(path).resolve()) for name, path in paths.items() if _is_path(name, path)}
    for kind in ("scheduler", "preemption", "chunking", "eviction", "router"):
        if isinstance(name := getattr(settings, kind), str) and (file := file_of(name)):
            changes[kind] = f"{file}:{name.rpartition(':')[2]}"
    return settings.but(
        request_rate=() if rate is None else (rate,),
        burstiness=1.0 if rate == math.inf else settings.burstiness,
        num_prompts=None if settings.duration else requests,
        repeats=1,
        **changes,
    )


def _is_path(setting: str, value: str | None) -> bool:
    """A folder that happens to have a GPU's name does not describe it."""
    return value is not None and (Path(value).is_file() if setting == "gpu" else Path(value).exists())


def _versions() -> dict[str, str]:
    loaded = (sys.modules.get(name) for name in ("numpy", "torch", "transformers", "triton", "numba"))
    versions = {module.__name__: str(module.__version__) for module in loaded if module}
    return {"testbed": testbed.__version__, "python": platform.python_version(), **versions}
