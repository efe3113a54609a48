"""The ways to serve a workload, behind one interface."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from testbed.config.engine import EngineConfig
from testbed.config.pools import real_pools_of
from testbed.config.settings import Settings, definitions, flag_name, refuse_changed
from testbed.errors import InputError
from testbed.policy.plugins.registry import PolicySpecs
from testbed.results.metrics.drafts import draft_figures
from testbed.results.metrics.window import Table
from testbed.results.records import Period, ReplicaLog, WorkloadInfo
from testbed.workload.client import Client
from testbed.workload.workload import Column

# Hears how many requests of a run are done.
Progress = Callable[[int], None]


class BackendResult(NamedTuple):
    logs: list[ReplicaLog]
    periods: Sequence[Period]
    # For the summary.
    figures: dict[str, Any]
    warnings: Sequence[str] = ()
    # For `run.json`: each kind of replica, with the ids of those that ran.
    pools: Sequence[dict[str, Any]] = ()
    # From a server: the requests as they really left, samples of its metrics, and the settings that it decided.
    workload_info: WorkloadInfo | None = None
    samples: Table | None = None
    settings: Mapping[str, Any] = {}


class Backend(Protocol):
    name: str
    # The fields of an `EngineConfig`: of the first pool that decodes, or those that a server tells.
    limits: dict[str, Any]
    choices: PolicySpecs
    hardware: dict[str, Any]
    warnings: list[str]

    @property
    def kv_bytes_per_token(self) -> int | None: ...

    def serve(self, client: Client, seed: int, progress: Progress | None) -> BackendResult:
        """Serves all of a client's requests, starting with an empty cache."""


class RealBackend:
    name = "real"

    def __init__(self, settings: Settings) -> None:
        from testbed.real.engine import Engine
        from testbed.real.structured.grammars import constrainer

        # A grammar ends in an end-of-sequence token.
        self.engine = engine = Engine(settings, ignores_eos=settings.structured_outputs is None)
        self.config, self.limits, self.close = engine.config, asdict(engine.config), engine.close
        self.choices, self.hardware, self.warnings = engine.choices, engine.hardware, engine.warnings
        self.kv_bytes_per_token = engine.model.kv_bytes_per_token
        self._text = prompt_text_of(settings, engine.folder, engine.config, self.warnings)
        shape = settings.structured_outputs
        self._constrain = None if shape is None else constrainer(engine, shape)
        engine.warm_up()

    def serve(self, client: Client, seed: int, progress: Progress | None) -> BackendResult:
        from testbed.real.bench.load import LoadRun

        run, facts = LoadRun(self.engine, client, seed, text=self._text, constrain=self._constrain), self.engine.facts()
        with self.engine.serving():
            logs = run.run(progress)
        pool = {"role": "combined", "replicas": 1, **self.hardware, "engine": self.limits}
        pool |= {"work": facts["work"], "replica_ids": [0]}
        figures = measured_figures(self.engine.tally, self.config, facts)
        return BackendResult(logs, [Period(0, "serving", 0, run.last_ns)], figures, (), [pool])


def prompt_text_of(settings: Settings, folder: Path | None, config: EngineConfig, warnings: list[str]) -> Column | None:
    if settings.prompt_text:
        from testbed.real.bench.prompt_text import read_prompt_text

        return read_prompt_text(settings.prompt_text, folder)
    if config.draft_tokens:
        warnings.append("The prompts are random tokens, so drafts fare as on no real text. Give --prompt-text.")
    return None


def measured_figures(tally: Counter[str], config: EngineConfig, facts: Mapping[str, Any]) -> dict[str, Any]:
    """For a summary. `facts` are a real engine's."""
    counts = {name: tally[name] for name in ("swapped_tokens", "tier_tokens", "transferred_tokens")}
    return counts | facts["drafts"] | draft_figures(tally, config.draft_tokens)


def check_measurable(settings: Settings) -> None:
    """Raises `InputError`, as far as that is known without loading a model or asking a server."""
    if settings.launch or settings.url:
        refuse_changed(settings, ["prompt_text"], "a server, whose prompts are made of common words")
    if settings.launch:
        return
    if settings.url:
        theirs = [
            name
            for name, _, flag in definitions()
            if flag.group in ("Deployment", "Engine", "Policy", "Pools", "KV tier")
        ]
        for name in settings.model_fields_set & {*theirs, "prediction_error", "ray_address"} - {"model"}:
            raise InputError(
                f"{flag_name(name)} is for the server to set, and does not apply with --url. Leave it out."
            )
    else:
        refuse_changed(settings, ["timeout"], "the engine in this process, only with --url")
        for pool in real_pools_of(settings):
            PolicySpecs.without_oracles(pool.settings)
        if has_fleet(settings):
            refuse_changed(settings, ["torch_profile"], "several replicas")


def has_fleet(settings: Settings) -> bool:
    return settings.replicas > 1 or bool(settings.prefill_replicas)


def workload_info(client: Client, rows: Column | None = None) -> WorkloadInfo:
    """With no SLOs and no tenants. Unless `rows` says which were sent, those are the first."""
    workload, sent = client.workload, slice(client.sent) if rows is None else rows
    traits = dict(zip(("due_ns", "sent_ns"), client.times_ns(), strict=True))
    for name in ("priority", "session", "pause_ns", "tenant", "max_tokens", "adapter"):
        traits[name] = getattr(workload, name)
    traits["wanted_tokens"] = workload.output_tokens
    columns = {name: column[sent] for name, column in traits.items() if column is not None}
    prefixes = workload.prefixes if rows is None or not workload.prefixes else list(map(workload.prefix, rows.tolist()))
    tenants = [(name, ()) for name in workload.tenant_names]
    return WorkloadInfo(columns, (), tenants, prefixes, adapter_names=workload.adapter_names)
