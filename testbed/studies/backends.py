"""The ways to serve a workload, behind one interface."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

from testbed.config.settings import Settings, definitions, flag_name, refuse_changed
from testbed.config.units import delay_ns
from testbed.cost.work import Work
from testbed.errors import InputError
from testbed.policy.registry import Choices
from testbed.results.drafts import draft_figures
from testbed.results.records import Asked, Period, ReplicaLog
from testbed.results.window import Table
from testbed.workload.client import Client
from testbed.workload.workload import Column

# Hears how many requests of a run are done.
Progress = Callable[[int], None]


class Served(NamedTuple):
    logs: list[ReplicaLog]
    periods: Sequence[Period]
    # For the summary.
    figures: dict[str, Any]
    warnings: Sequence[str] = ()
    # For `run.json`: each kind of replica, with the ids of those that ran.
    pools: Sequence[dict[str, Any]] = ()
    # From a server: the requests as they really left, samples of its metrics, and the settings that it decided.
    asked: Asked | None = None
    samples: Table | None = None
    settings: Mapping[str, Any] = {}


class Backend(Protocol):
    name: str
    # The fields of an `EngineConfig`: of the first pool that decodes, or those that a server tells.
    limits: dict[str, Any]
    choices: Choices
    hardware: dict[str, Any]
    warnings: list[str]

    @property
    def kv_bytes_per_token(self) -> int | None: ...

    def serve(self, client: Client, seed: int, progress: Progress | None) -> Served:
        """Serves all of a client's requests, starting with an empty cache."""


class Measured:
    name = "real"

    def __init__(self, settings: Settings) -> None:
        from testbed.real.engine import Engine
        from testbed.real.grammars import constrainer
        from testbed.real.prompt_text import read_prompt_text

        self.engine = engine = Engine(settings)
        self._text = read_prompt_text(settings.prompt_text, engine.folder) if settings.prompt_text else None
        shape = settings.structured_outputs
        self._constrain = None if shape is None else constrainer(engine, shape)
        self.config, self.limits = engine.config, asdict(engine.config)
        self.kv_bytes_per_token = engine.model.kv_bytes_per_token
        self.choices = engine.choices
        self.hardware = engine.hardware
        self.warnings = engine.warnings
        self._work = Work.of_checkpoint(
            str(engine.folder or settings.model), engine.model.dtype.itemsize, self.hardware["device"]
        )
        engine.warm_up()
        self._engines = [engine, *(engine.sibling() for _ in range(settings.replicas - 1))]
        self._router_delay_ns = delay_ns(settings.router_delay)
        if self.config.draft_tokens and self._text is None:
            self.warnings.append(
                "The prompts are random tokens, so drafts fare as on no real text. Give --prompt-text."
            )
        if settings.replicas > 1:
            self.warnings.append(
                f"The {settings.replicas} replicas take turns on one device. Their routing and hits are those of a "
                "fleet, but their latencies are not."
            )

    def serve(self, client: Client, seed: int, progress: Progress | None) -> Served:
        from testbed.real.load import LoadRun

        if self._text is not None and len(self._text) < client.workload.input_tokens.max():
            raise InputError(f"--prompt-text has {len(self._text):,} tokens, fewer than a prompt. Give a longer text.")
        run = LoadRun(self._engines, client, seed, self._router_delay_ns, text=self._text, constrain=self._constrain)
        with self.engine.serving():
            logs = run.run(progress)
        tally = sum((engine.tally for engine in self._engines), Counter[str]())
        figures = {"swapped_tokens": tally["swapped_tokens"], **self.engine.draft_facts}
        figures |= draft_figures(tally, self.config.draft_tokens)
        periods = [Period(log.replica, "serving", 0, run.last_ns) for log in logs]
        pool = {"role": "combined", "replicas": len(self._engines), **self.hardware, "engine": self.limits}
        pool |= {"work": self._work and asdict(self._work), "replica_ids": list(range(len(self._engines)))}
        return Served(logs, periods, figures, (), [pool])


def check_measurable(settings: Settings) -> None:
    """Raises `InputError`, as far as that is known without loading a model or asking a server."""
    if settings.launch or settings.url:
        refuse_changed(settings, ["prompt_text"], "a server, whose prompts are made of common words")
    if settings.launch:
        return
    if settings.url:
        theirs = [name for name, _, flag in definitions() if flag.group in ("Deployment", "Engine", "Policy")]
        for name in settings.model_fields_set & {*theirs, "prediction_error"} - {"model"}:
            raise InputError(
                f"{flag_name(name)} is for the server to set, and does not apply with --url. Leave it out."
            )
    else:
        refuse_changed(settings, ["timeout"], "the engine in this process, only with --url")
        Choices.without_oracles(settings)


def asked_of(client: Client, rows: Column | None = None) -> Asked:
    """With no SLOs and no tenants. Unless `rows` says which were sent, those are the first."""
    workload, sent = client.workload, slice(client.sent) if rows is None else rows
    traits = dict(zip(("due_ns", "sent_ns"), client.times_ns(), strict=True))
    traits |= {name: getattr(workload, name) for name in ("priority", "session", "pause_ns", "tenant")}
    traits["wanted_tokens"] = workload.output_tokens
    columns = {name: column[sent] for name, column in traits.items() if column is not None}
    prefixes = workload.prefixes if rows is None or not workload.prefixes else list(map(workload.prefix, rows.tolist()))
    return Asked(columns, (), [(name, ()) for name in workload.tenant_names], prefixes)
