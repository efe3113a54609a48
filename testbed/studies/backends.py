"""The two ways to serve a workload, behind one interface."""

from collections.abc import Callable
from typing import Any, Protocol

from testbed.config.engine import EngineConfig
from testbed.config.settings import Settings
from testbed.cost.pricing import price
from testbed.cost.profile import Profile
from testbed.policy.registry import Policies, policy_class
from testbed.policy.scheduler import Scheduler
from testbed.results.records import ReplicaLog
from testbed.sim.cluster import Cluster
from testbed.workload.client import Client

# Hears how many requests of a run are done.
Progress = Callable[[int], None]


class Backend(Protocol):
    name: str
    config: EngineConfig
    kv_bytes_per_token: int
    hardware: dict[str, Any]
    warnings: list[str]

    def serve(self, client: Client, progress: Progress | None) -> list[ReplicaLog]:
        """Serves all of a client's requests, starting with an empty cache."""


class Simulated:
    name = "sim"

    def __init__(self, settings: Settings, profile: Profile | None = None) -> None:
        """`profile` takes the place of the one that the settings name."""
        self._settings = settings
        self._router = policy_class("router", settings.router)
        self.pricing = pricing = price(settings, profile, Policies.of(settings).scheduler.default_chunked_prefill)
        self.config = pricing.config
        self.kv_bytes_per_token = pricing.kv_bytes_per_token
        self.hardware = pricing.hardware
        self.warnings = pricing.warnings

    def serve(self, client: Client, progress: Progress | None) -> list[ReplicaLog]:
        schedulers = [Scheduler(self.config, Policies.of(self._settings)) for _ in range(self._settings.replicas)]
        cost, lockstep = self.pricing.cost, self.pricing.lockstep
        return Cluster(client, schedulers, self._router(), cost, lockstep=lockstep, progress=progress).run()


class Measured:
    name = "real"

    def __init__(self, settings: Settings) -> None:
        from testbed.real.engine import Engine

        self._seed = settings.seed
        self.engine = engine = Engine(settings)
        self.config = engine.config
        self.kv_bytes_per_token = engine.model.kv_bytes_per_token
        self.hardware = engine.hardware
        self.warnings = engine.warnings
        engine.warm_up()

    def serve(self, client: Client, progress: Progress | None) -> list[ReplicaLog]:
        from testbed.real.load import LoadRun

        return [LoadRun(self.engine, client, self._seed).run(progress)]
