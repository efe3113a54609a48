"""The ways to serve a workload, behind one interface."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from testbed.call_graph import waits_among
from testbed.config.pools import real_pools_of
from testbed.config.settings import Settings, flag_name, refuse_changed, settings_where
from testbed.config.units import NS_PER_S
from testbed.errors import InputError
from testbed.json_types import Json
from testbed.policy.plugins.registry import PolicySpecs
from testbed.policy.recording import RecordedPoints
from testbed.results.records import Period, WorkloadInfo
from testbed.results.replica_log import ReplicaLog
from testbed.results.table import Table
from testbed.workload.client import Client
from testbed.workload.source import LoadSource
from testbed.workload.workload import Column

# Is called with the number of a run's requests that are done.
Progress = Callable[[int], None]
_NS_PER_HOUR = 3600 * NS_PER_S
_SERVER_SIDE_GROUPS = ("Deployment", "Engine", "Policy", "Pools", "KV tier", "Autoscaling")
# What only a server can set. `--model` is not among them, since it names which of its models to ask.
_SERVER_SIDE_SETTINGS = {
    *settings_where(lambda flag: flag.group in _SERVER_SIDE_GROUPS),
    "prediction_error",
    "ray_address",
} - {"model"}


class BackendResult(NamedTuple):
    """What a back end recorded of one run."""

    logs: list[ReplicaLog]
    periods: Sequence[Period]
    # Keys that it adds to the summary.
    figures: Json
    warnings: Sequence[str] = ()
    # For `run.json`: each kind of replica, with the ids of those that ran.
    pools: Sequence[Json] = ()
    # From a server: the requests as they really left, samples of its metrics, and the settings that it decided.
    workload_info: WorkloadInfo | None = None
    samples: Table | None = None
    settings: Mapping[str, Any] = {}
    # The policies' own numbers.
    recorded: Sequence[RecordedPoints] = ()
    # From simulated prefill replicas: for each prompt that was computed, its request's id and then the time.
    prefill_ends: Sequence[int] = ()


class Backend(Protocol):
    """A deployment that can serve any number of runs."""

    # "sim" or "real".
    name: str
    # The fields of an `EngineConfig`: of the first pool that decodes, or those that a server tells.
    limits: Json
    choices: PolicySpecs
    hardware: Json
    warnings: list[str]

    @property
    def kv_bytes_per_token(self) -> int | None: ...

    def serve(self, client: Client, seed: int, progress: Progress | None) -> BackendResult:
        """Serves all of a client's requests, starting with an empty cache."""


def check_measurable(source: LoadSource) -> None:
    """Refuses settings that cannot be measured, as far as that is known without loading a model or asking a server."""
    settings = source.settings
    source.refuse_images("only the simulator takes images")
    if settings.launch or settings.url:
        refuse_changed(settings, ["prompt_text"], "a server, whose prompts are made of common words")
    if settings.launch:
        return
    if settings.url:
        refused = settings.model_fields_set & _SERVER_SIDE_SETTINGS
        if refused:
            flag = flag_name(min(refused))
            raise InputError(f"{flag} is for the server to set, and does not apply with --url. Leave it out.")
        return
    refuse_changed(settings, ["timeout"], "the engine in this process, only with --url")
    for pool in real_pools_of(settings):
        PolicySpecs.without_oracles(pool.settings)
    if has_fleet(settings):
        refuse_changed(settings, ["torch_profile"], "several replicas, or one behind --admission or --autoscale")


def has_fleet(settings: Settings) -> bool:
    """Returns whether a measured run needs a front end, with each engine in a process of its own."""
    return not settings.is_one_replica or settings.changed("admission")


def hours_of(period: Period, gpus_per_replica: int) -> float:
    """Returns the GPU hours of a period."""
    return (period.end_ns - period.start_ns) * gpus_per_replica / _NS_PER_HOUR


def held_figures(periods: Sequence[Period], hours: Sequence[float]) -> Json:
    """Returns a summary's figures on the GPUs that a fleet held. `hours` has the GPU hours of each period."""
    by_state: dict[str, float] = {}
    for period, period_hours in zip(periods, hours, strict=True):
        by_state[period.state] = by_state.get(period.state, 0) + period_hours
    return {"gpu_hours": sum(hours), "gpu_hours_by_state": by_state, "peak_replicas": _peak_replicas(periods)}


def _peak_replicas(periods: Sequence[Period]) -> int:
    """Returns the most replicas that were awake at once."""
    changes: Counter[int] = Counter()
    for period in periods:
        if period.state != "asleep":
            changes.update({period.start_ns: 1, period.end_ns: -1})
    return max([0, *accumulate(changes[time_ns] for time_ns in sorted(changes))])


def workload_info(client: Client, rows: Column | None = None) -> WorkloadInfo:
    """Describes the requests that a client sent, without any SLOs. They are the first ones, unless `rows` are given."""
    workload = client.workload
    due_ns, sent_ns = client.times_ns()
    columns = {
        "due_ns": due_ns,
        "sent_ns": sent_ns,
        "priority": workload.priority,
        "session": workload.session,
        "program": workload.program,
        "pause_ns": workload.pause_ns,
        "tool": workload.tool,
        "ends_session": workload.ends_session,
        "tenant": workload.tenant,
        "max_tokens": workload.max_tokens,
        "adapter": workload.adapter,
        "wanted_tokens": workload.output_tokens,
    }
    if workload.is_interleaved:
        # Such a request may fall due after its own time, which a replay needs.
        columns["arrival_ns"] = workload.arrival_ns
    sent = slice(client.sent) if rows is None else rows
    sent_columns: Table = {name: column[sent] for name, column in columns.items() if column is not None}
    if workload.waits_for is not None:
        waits_for = workload.waits_for
        sent_columns["waits_for"] = waits_for[sent] if rows is None else waits_among(waits_for, rows.tolist())
    prefixes = workload.prefixes
    if rows is not None and prefixes:
        prefixes = [workload.prefix(row) for row in rows.tolist()]
    tenants = [(name, ()) for name in workload.tenant_names]
    # Only a server's requests come with `rows`, and they have no images.
    images = workload.images[: client.sent] if workload.images else None
    return WorkloadInfo(
        sent_columns,
        tenants=tenants,
        prefixes=prefixes,
        adapter_names=workload.adapter_names,
        tool_names=workload.tool_names,
        images=images,
    )
