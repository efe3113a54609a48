"""The two ways to serve a workload, behind one interface."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

from testbed.config.engine import EngineConfig
from testbed.config.settings import Settings
from testbed.config.units import delay_ns
from testbed.cost.work import Work
from testbed.policy.registry import Choices
from testbed.results.records import Asked, Period, ReplicaLog
from testbed.workload.client import Client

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


class Backend(Protocol):
    name: str
    # Of the first pool that decodes, if there are several.
    config: EngineConfig
    kv_bytes_per_token: int
    choices: Choices
    hardware: dict[str, Any]
    warnings: list[str]

    def serve(self, client: Client, seed: int, progress: Progress | None) -> Served:
        """Serves all of a client's requests, starting with an empty cache."""


class Measured:
    name = "real"

    def __init__(self, settings: Settings) -> None:
        from testbed.real.engine import Engine

        self.engine = engine = Engine(settings)
        self.config = engine.config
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
        if settings.replicas > 1:
            self.warnings.append(
                f"The {settings.replicas} replicas take turns on one device. Their routing and hits are those of a "
                "fleet, but their latencies are not."
            )

    def serve(self, client: Client, seed: int, progress: Progress | None) -> Served:
        from testbed.real.load import LoadRun

        run = LoadRun(self._engines, client, seed, self._router_delay_ns)
        with self.engine.serving():
            logs = run.run(progress)
        figures = {"swapped_tokens": sum(engine.tally["swapped_tokens"] for engine in self._engines)}
        periods = [Period(log.replica, "serving", 0, run.last_ns) for log in logs]
        pool = {"role": "combined", "replicas": len(self._engines), **self.hardware, "engine": asdict(self.config)}
        pool |= {"work": self._work and asdict(self._work), "replica_ids": list(range(len(self._engines)))}
        return Served(logs, periods, figures, (), [pool])


def asked_of(client: Client) -> Asked:
    """With no SLOs and no tenants."""
    due_ns, sent_ns = client.times_ns()
    workload = client.workload
    traits = {name: getattr(workload, name) for name in ("priority", "session", "pause_ns", "tenant")}
    traits["wanted_tokens"] = workload.output_tokens
    columns = {name: column[: client.sent] for name, column in traits.items() if column is not None}
    tenants = [(name, ()) for name in workload.tenant_names]
    return Asked({"due_ns": due_ns, "sent_ns": sent_ns, **columns}, (), tenants, workload.prefixes)
