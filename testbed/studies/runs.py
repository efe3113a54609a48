"""Runs a load on a back end."""

import math
import platform
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, cast

import testbed
from testbed.config.groups.load import DEFAULT_WARM_UPS
from testbed.config.settings import Settings, flag_name, settings_where
from testbed.config.slo import parse_slos
from testbed.errors import InputError
from testbed.policy.plugins.built_in import KINDS
from testbed.policy.plugins.loading import file_of
from testbed.results.metrics.batches import batch_figures
from testbed.results.metrics.holding import admission_lag
from testbed.results.metrics.summary import summarize
from testbed.results.records import Records, collect
from testbed.results.run import Run
from testbed.results.storage import store
from testbed.studies.backends.base import Backend, asked_of
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.backends.trust import assess
from testbed.studies.search.early_stopper import EarlyStopper
from testbed.workload.client import Client
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

# Hears what is being done, how much of it is done, and of how much.
Reporter = Callable[[str, int, int], None]
_PATHS = settings_where(lambda flag: flag.is_path)
_READS = {"priority": "priorities", "tenant": "tenants", "session": "conversations"}


class Result(NamedTuple):
    """A run that is not stored yet."""

    info: dict[str, Any]
    records: Records
    stopped_early: bool

    @property
    def summary(self) -> dict[str, Any]:
        return cast(dict[str, Any], self.info["summary"])

    def stored(self, out: str | None) -> Run:
        return store.make_run(self.info, self.records, Path(out) if out else None)


def perform(
    backend: Backend,
    source: LoadSource,
    settings: Settings,
    rate: float | None,
    report: Reporter | None = None,
    *,
    impatient: bool = False,
) -> Result:
    """`settings` are those that the back end was made from, with the run's own seed and length.

    An `impatient` run stops sending once it cannot meet its SLOs any more.
    """
    workload, slos = source.workload(rate, settings.seed, settings.num_prompts), parse_slos(settings.slo)
    if settings.in_batches and workload.pause_ns is not None:
        raise InputError("Conversations cannot be sent in batches. Use --turns 1, or a load without them.")
    impatient &= bool(slos) and not any(tenant.slos for tenant in source.tenants) and not source.timed
    patience = EarlyStopper(slos, len(workload)).exhausted_by if impatient else None
    client = Client(workload, settings.max_concurrency, hopeless=patience, in_batches=settings.in_batches)
    label = "Requests" if rate is None else f"Requests at {rate:g}/s"
    _warm_up(backend, source, settings)
    served = backend.serve(client, settings.seed, report and (lambda done: report(label, done, len(workload))))
    own_slos = {tenant.name: tenant.slos for tenant in source.tenants}
    tenants = [(name, own_slos.get(name, ())) for name in workload.tenant_names]
    asked = replace(served.asked or asked_of(client), slos=slos, tenants=tenants, trim=settings.trim)
    records = collect(served.logs, asked, served.periods, served.samples)
    served.logs.clear()
    sent = len(records.requests["id"])
    pace: Any = "closed" if client.closed_loop else "flat" if settings.rate_shape == "flat" else "shaped"
    lengths = [pool.pricing.config.max_model_len for pool in backend.pools] if isinstance(backend, SimBackend) else []
    longest = (min if settings.prefill_replicas else max)(lengths, default=backend.limits.get("max_model_len"))
    summary = summarize(records, pace=pace, max_model_len=longest)
    warnings = [*backend.warnings, *source.warnings, *_idle_policies(backend, settings, workload)]
    if served.figures.get("partial"):
        warnings.insert(
            0,
            f"This run is partial: it was interrupted after {sent:,} of {len(workload):,} requests.",
        )
    summary = {
        "backend": backend.name,
        "request_rate": None if rate == math.inf else rate or workload.rate,
        "seed": settings.seed,
        **summary,
        "admission_lag": admission_lag(records.requests) if source.timed else None,
        "partial": False,
        **served.figures,
        **(batch_figures(records.requests, settings.max_concurrency or 1) if settings.in_batches else {}),
        "num_blocks": backend.limits.get("num_blocks"),
        "kv_bytes_per_token": backend.kv_bytes_per_token,
        "warnings": [*warnings, *summary["warnings"], *served.warnings],
    }
    info: dict[str, Any] = {
        "backend": backend.name,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": settings.seed,
        "config": _to_repeat(settings.replace(**served.settings), rate, sent).as_config(backend.name),
        "engine": backend.limits,
        "policies": {kind: choice.as_json() for kind, choice in backend.choices.items()},
        "hardware": backend.hardware,
        "pools": list(served.pools),
        "versions": _versions(),
        "trace_sha256": workload.sha256,
        "profile": None,
    }
    if isinstance(backend, SimBackend):
        trust, warnings = assess(backend, settings, records, summary)
        summary |= _token_prices(summary) | trust | {"warnings": summary["warnings"] + warnings}
        info["profile"] = backend.pricing.profile.model_dump(mode="json") if backend.pricing.profile else None
    return Result(info | {"summary": summary | {"grid": {}}}, records, client.sent < len(workload))


def _warm_up(backend: Backend, source: LoadSource, settings: Settings) -> None:
    """With other requests of the same kind, one at a time or as many as the load allows."""
    remote = bool(settings.url or settings.launch)
    if count := DEFAULT_WARM_UPS * remote if settings.num_warmups is None else settings.num_warmups:
        workload = source.sample(settings.seed + 1, count)
        client = Client(workload, settings.max_concurrency or 1, in_batches=settings.in_batches)
        if backend.serve(client, settings.seed + 1, None).figures.get("partial"):
            raise KeyboardInterrupt


def _idle_policies(backend: Backend, settings: Settings, workload: Workload) -> list[str]:
    """In a grid, other runs may have a use for them, so they are not refused."""
    warnings = [
        f"--{kind} {choice.name} goes by {_READS[column]}, and this load has none."
        for kind, choice in backend.choices.items()
        if (column := choice.trait("reads")) in _READS and getattr(workload, column) is None and settings.changed(kind)
    ]
    predicts = any(
        choice.source or choice.values.get("by") == "predicted" or choice.name == "deadline"
        for choice in backend.choices.values()
    )
    causes = {
        "with one replica": ["router", "router_delay"] * settings.is_one_replica,
        "without prefix caching": ["eviction"] * (not settings.enable_prefix_caching and not settings.pool),
        "since no policy reads predicted lengths": ["prediction_error"] * (not predicts and not settings.pool),
    }
    return warnings + [
        f"{flag_name(name)} does nothing {cause}."
        for cause, names in causes.items()
        for name in names
        if settings.changed(name)
    ]


def _token_prices(summary: dict[str, Any]) -> dict[str, float | None]:
    cost, output = summary["cost_usd"], summary["total_output_tokens"]
    counts = {"usd_per_million_tokens": summary["total_input_tokens"] + output, "usd_per_million_output_tokens": output}
    return {key: 1e6 * cost / count if count and cost is not None else None for key, count in counts.items()}


def with_absolute_paths(settings: Settings) -> Settings:
    changes = _absolute({name: getattr(settings, name) for name in (*_PATHS, *KINDS)})
    changes |= {
        name: _absolute(own) for name in ("prefill_config", "decode_config") if (own := getattr(settings, name))
    }
    return settings.replace(**changes, pool=tuple(map(_absolute, settings.pool)))


def _absolute(values: dict[str, Any]) -> dict[str, Any]:
    changes = {}
    for name, value in values.items():
        if name in _PATHS and isinstance(value, str) and _is_path(name, value):
            changes[name] = str(Path(value).resolve())
        elif name in KINDS and isinstance(value, str) and (file := file_of(value)):
            changes[name] = f"{file}:{value.rpartition(':')[2]}"
    return values | changes


def _to_repeat(settings: Settings, rate: float | None, requests: int) -> Settings:
    """Settings that give this one run again, from any folder."""
    return with_absolute_paths(settings).replace(
        request_rate=() if rate is None else (rate,),
        burstiness=1.0 if rate == math.inf else settings.burstiness,
        num_prompts=None if settings.duration else requests,
        repeats=1,
        find_capacity=False,
        ray_address=None,
    )


def _is_path(setting: str, value: str | None) -> bool:
    """A folder that happens to have a GPU's name does not describe it."""
    return value is not None and (Path(value).is_file() if setting == "gpu" else Path(value).exists())


def _versions() -> dict[str, str]:
    loaded = (sys.modules.get(name) for name in ("numpy", "torch", "transformers", "triton", "numba"))
    versions = {module.__name__: str(module.__version__) for module in loaded if module}
    return {"testbed": testbed.__version__, "python": platform.python_version(), **versions}
