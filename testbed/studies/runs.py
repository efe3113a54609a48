"""Runs one load on a back end, and builds the run's `run.json`."""

import math
import platform
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import compress
from pathlib import Path
from typing import NamedTuple, cast

import testbed
from testbed.config.groups.load import DEFAULT_WARM_UPS
from testbed.config.settings import Settings, flag_name
from testbed.config.slo import parse_slos
from testbed.config.units import NS_PER_S
from testbed.errors import InputError
from testbed.json_types import Json
from testbed.policy.images import image_totals
from testbed.results.collecting import collect
from testbed.results.endings import REJECTED
from testbed.results.metrics.batches import batch_figures
from testbed.results.metrics.holding import admission_lag
from testbed.results.metrics.recorded import recorded_table
from testbed.results.metrics.summary import Pace, summarize
from testbed.results.programs import with_programs
from testbed.results.records import Records
from testbed.results.run import Run
from testbed.results.run_summary import RunSummary
from testbed.results.storage import store
from testbed.studies.backends.base import Backend, BackendResult, Progress, workload_info
from testbed.studies.backends.model_error import error_sides
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.backends.trust import assess
from testbed.studies.paths import with_absolute_paths
from testbed.workload.client import Client
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

# Is called with what is being done, how much of it is done, and of how much.
Reporter = Callable[[str, int, int], None]
# The columns of a workload that a policy may read, and what a warning calls them.
_COLUMN_TITLES = {"priority": "priorities", "tenant": "tenants", "session": "conversations"}
# An engine that is anywhere near keeping up has long finished a lead-in by then.
_LEAD_IN_PAUSE_NS = 600 * NS_PER_S


class Result(NamedTuple):
    """A run that is not stored yet."""

    # The content of its `run.json`.
    info: Json
    records: Records
    stopped_early: bool

    @property
    def summary(self) -> RunSummary:
        return cast(RunSummary, self.info["summary"])

    def stored(self, out: str | None) -> Run:
        """Returns it as a `Run`, stored under `out` unless that is None."""
        return store.make_run(self.info, self.records, Path(out) if out else None)


def perform(
    backend: Backend,
    source: LoadSource,
    settings: Settings,
    rate: float | None,
    report: Reporter | None = None,
    *,
    stop_early: bool = False,
    lead_in: int = 0,
) -> Result:
    """Runs a load at `rate`. `settings` are those that the back end was made from, with the run's seed and length.

    With `stop_early`, the run stops sending once it cannot meet its SLOs any more.
    A trimmed, simulated run may begin with `lead_in` more requests and a pause. It is then judged with full caches,
    and without the backlog that filling them leaves.
    """
    if lead_in and settings.num_prompts:
        workload = source.workload(rate, settings.seed, lead_in + settings.num_prompts)
        workload = workload.with_lead_in(lead_in, _LEAD_IN_PAUSE_NS)
    else:
        workload = source.workload(rate, settings.seed, settings.num_prompts)
    client = _client(source, settings, workload, stop_early)
    _warm_up(backend, source, settings)
    served = backend.serve(client, settings.seed, _progress(report, rate, len(workload)))
    records = _collect_records(served, client, source, settings)
    sent = len(records.requests["id"])

    warnings = [*settings.deployment_warnings, *backend.warnings, *source.warnings]
    warnings += _unused_policy_warnings(backend, settings, workload)
    if served.figures.get("partial"):
        warnings.insert(0, f"This run is partial: it was interrupted after {sent:,} of {len(workload):,} requests.")
    max_model_len = _max_model_len(backend, settings)
    figures = summarize(
        records,
        pace=_pace(client, settings),
        max_model_len=max_model_len,
        prompt_budget=_prompt_budget(backend, max_model_len),
    )
    # Which keys the back end adds depends on the back end.
    summary = cast(
        RunSummary,
        {
            "backend": backend.name,
            "request_rate": None if rate == math.inf else rate or workload.rate,
            "seed": settings.seed,
            **figures,
            "admission_lag": admission_lag(records.requests) if source.timed else None,
            "partial": False,
            **served.figures,
            "num_blocks": backend.limits.get("num_blocks"),
            "kv_bytes_per_token": backend.kv_bytes_per_token,
            "state_bytes_per_request": _state_bytes(backend),
            "warnings": [*warnings, *figures["warnings"], *served.warnings],
        },
    )
    if settings.in_batches:
        summary = {**summary, **batch_figures(records.requests, settings.max_concurrency or 1)}
    if isinstance(backend, SimBackend):
        _add_simulated_figures(summary, backend, settings, records)
    summary["grid"] = {}

    info = {
        "backend": backend.name,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": settings.seed,
        "config": _settings_to_repeat(settings.replace(**served.settings), rate, sent).as_config(backend.name),
        "engine": backend.limits,
        "policies": {kind: policy.as_json() for kind, policy in backend.choices.items()},
        "hardware": backend.hardware,
        "pools": list(served.pools),
        "versions": _versions(),
        "trace_sha256": workload.sha256,
        "profile": _profile_json(backend),
        "summary": summary,
    }
    return Result(info, records, stopped_early=client.sent < len(workload))


def _client(source: LoadSource, settings: Settings, workload: Workload, stop_early: bool) -> Client:
    if settings.in_batches and workload.has_waits:
        raise InputError("Conversations cannot be sent in batches. Use --turns 1, or a load without them.")
    slos = parse_slos(settings.slo)
    has_tenant_slos = any(tenant.slos for tenant in source.tenants)
    should_stop = None
    if stop_early and slos and not has_tenant_slos:
        from testbed.studies.search.early_stopper import EarlyStopper

        should_stop = EarlyStopper(slos, workload, is_trimmed=not source.timed).should_stop
    return Client(workload, settings.max_concurrency, should_stop=should_stop, in_batches=settings.in_batches)


def _warm_up(backend: Backend, source: LoadSource, settings: Settings) -> None:
    """Sends other requests of the same kind, one at a time or as many as the load allows. A server gets some anyway."""
    count = settings.num_warmups
    if count is None and (settings.url or settings.launch):
        count = DEFAULT_WARM_UPS
    if not count:
        return
    workload = source.sample(settings.seed + 1, count)
    client = Client(workload, settings.max_concurrency or 1, in_batches=settings.in_batches)
    if backend.serve(client, settings.seed + 1, None).figures.get("partial"):
        raise KeyboardInterrupt


def _progress(report: Reporter | None, rate: float | None, total: int) -> Progress | None:
    if report is None:
        return None
    label = "Requests" if rate is None else f"Requests at {rate:g}/s"
    return lambda done: report(label, done, total)


def _collect_records(served: BackendResult, client: Client, source: LoadSource, settings: Settings) -> Records:
    """Joins the back end's logs with what was asked of it, and frees the logs."""
    tenant_slos = {tenant.name: tenant.slos for tenant in source.tenants}
    tenants = [(name, tenant_slos.get(name, ())) for name in client.workload.tenant_names]
    info = served.workload_info or workload_info(client)
    info = replace(
        info, slos=parse_slos(settings.slo), tenants=tenants, trim=settings.trim, lead_in=client.workload.lead_in
    )
    if settings.token_times:
        info = replace(info, timed=range(len(info.columns["due_ns"])))
    records = collect(served.logs, info, served.periods, served.samples)
    served.logs.clear()
    records = with_programs(records, _cut_programs(client))
    return replace(records, recorded=recorded_table(served.recorded))


def _cut_programs(client: Client) -> set[int]:
    """Returns the programs that have calls beyond the load's end, or calls that an interrupted run did not send."""
    workload = client.workload
    if workload.program is None:
        return set()
    due_ns, _ = client.times_ns()
    return {*workload.cut_programs, *workload.program[due_ns < 0].tolist()} - {-1}


def _pace(client: Client, settings: Settings) -> Pace:
    if client.closed_loop:
        return "closed"
    if settings.rate_shape == "flat":
        return "flat"
    return "shaped"


def _max_model_len(backend: Backend, settings: Settings) -> int | None:
    """Returns the longest request that the deployment takes. A disaggregated request must fit both sides."""
    if not isinstance(backend, SimBackend):
        return backend.limits.get("max_model_len")
    lengths = [pool.resolved_replica.config.max_model_len for pool in backend.pools]
    if settings.prefill_replicas:
        return min(lengths)
    return max(lengths)


def _prompt_budget(backend: Backend, max_model_len: int | None) -> int | None:
    """Returns the token budget if that, and not the length limit, decides which prompts are rejected."""
    if not isinstance(backend, SimBackend) or not max_model_len:
        return None
    configs = [pool.resolved_replica.config for pool in backend.pools if pool.role != "decode"]
    if any(config.enable_chunked_prefill for config in configs):
        return None
    budget = max(config.max_num_batched_tokens for config in configs)
    return budget if budget < max_model_len - 1 else None


def _unused_policy_warnings(backend: Backend, settings: Settings, workload: Workload) -> list[str]:
    """Warns of policies that do nothing in this run. They are not refused, since other runs of a grid may use them."""
    warnings = []
    for kind, policy in backend.choices.items():
        column = policy.trait("reads")
        if column in _COLUMN_TITLES and getattr(workload, column) is None and settings.changed(kind):
            warnings.append(f"--{kind} {policy.name} goes by {_COLUMN_TITLES[column]}, and this load has none.")
    reads_predictions = any(
        policy.source or policy.values.get("by") == "predicted" or policy.name == "deadline"
        for policy in backend.choices.values()
    )
    causes = {}
    if settings.is_one_replica:
        causes["router"] = causes["router_delay"] = causes["migration"] = "with one replica"
    if not settings.enable_prefix_caching and not settings.pool:
        causes["eviction"] = "without prefix caching"
    if not reads_predictions and not settings.pool:
        causes["prediction_error"] = "since no policy reads predicted lengths"
    warnings += [f"{flag_name(name)} does nothing {cause}." for name, cause in causes.items() if settings.changed(name)]
    return warnings


def _state_bytes(backend: Backend) -> int | None:
    """Returns a request's state on one GPU. The real engine runs no model that has one, and a server does not tell."""
    if isinstance(backend, SimBackend):
        return backend.resolved_replica.state_bytes_per_request
    return None if backend.kv_bytes_per_token is None else 0


def _add_simulated_figures(summary: RunSummary, backend: SimBackend, settings: Settings, records: Records) -> None:
    """Adds the images that were served, the price of a token, and how far the run can be trusted."""
    if images := records.workload.images:
        completed = compress(images, records.requests["ending"] < REJECTED)
        summary["total_images"], summary["total_image_tokens"] = image_totals(completed)
    output_tokens = summary["total_output_tokens"]
    all_tokens = summary["total_input_tokens"] + output_tokens
    summary["usd_per_million_tokens"] = _usd_per_million(summary["cost_usd"], all_tokens)
    summary["usd_per_million_output_tokens"] = _usd_per_million(summary["cost_usd"], output_tokens)
    trust = assess(backend, settings, records, summary)
    summary["error_band"] = trust.error_band
    summary["model_error"] = error_sides(backend)
    summary["slos"] = trust.verdicts
    summary["unvalidated"] = trust.unvalidated
    summary["warnings"] += trust.warnings


def _usd_per_million(cost_usd: float | None, tokens: int) -> float | None:
    if cost_usd is None or not tokens:
        return None
    return 1e6 * cost_usd / tokens


def _settings_to_repeat(settings: Settings, rate: float | None, requests: int) -> Settings:
    """Returns settings that give this one run again, from any folder."""
    settings = with_absolute_paths(settings)
    return settings.replace(
        request_rate=() if rate is None else (rate,),
        burstiness=1.0 if rate == math.inf else settings.burstiness,
        num_prompts=None if settings.duration else requests,
        repeats=1,
        find_capacity=False,
        ray_address=None,
    )


def _profile_json(backend: Backend) -> Json | None:
    if isinstance(backend, SimBackend) and backend.resolved_replica.profile:
        return backend.resolved_replica.profile.model_dump(mode="json")
    return None


def _versions() -> dict[str, str]:
    """Returns the versions of testbed, Python, and those numerical libraries that are loaded."""
    modules = (sys.modules.get(name) for name in ("numpy", "torch", "transformers", "triton", "numba"))
    versions = {module.__name__: str(module.__version__) for module in modules if module}
    return {"testbed": testbed.__version__, "python": platform.python_version(), **versions}
