"""The two ways to serve a workload, behind one interface."""

from collections.abc import Callable
from typing import Any, Protocol

from testbed.config.engine import EngineConfig
from testbed.config.limits import default_batch_limits, resolve_limits
from testbed.config.settings import Settings
from testbed.config.units import parse_duration_ns
from testbed.cost.deployment import Deployment
from testbed.cost.roofline import Roofline
from testbed.cost.step_cost import FixedStep, StepCost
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

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.warnings: list[str] = []
        self._router = policy_class("router", settings.router)
        deployment = Deployment.of(settings)
        gpu = deployment.gpu
        self.config = resolve_limits(
            settings,
            model_limit=deployment.model.max_len,
            defaults=default_batch_limits(gpu.name, gpu.memory_bytes),
            chunk_by_default=Policies.of(settings).scheduler.default_chunked_prefill,
            blocks_that_fit=lambda budget, seqs: deployment.blocks_that_fit(settings, budget, seqs),
            warnings=self.warnings,
        )
        room = deployment.blocks_that_fit(settings, self.config.max_num_batched_tokens, self.config.max_num_seqs)
        if self.config.num_blocks > room:
            self.warnings.append(f"--num-blocks is above the {room} blocks that the GPU has room for.")
        self.kv_bytes_per_token = deployment.kv_bytes_per_token
        self.hardware = {"device": gpu.name, "count": deployment.tp * settings.replicas}
        self.cost: StepCost = (
            FixedStep(parse_duration_ns(settings.step_time)) if settings.step_time else Roofline(deployment)
        )

    def serve(self, client: Client, progress: Progress | None) -> list[ReplicaLog]:
        schedulers = [Scheduler(self.config, Policies.of(self._settings)) for _ in range(self._settings.replicas)]
        return Cluster(client, schedulers, self._router(), self.cost, progress=progress).run()


class Measured:
    name = "real"

    def __init__(self, settings: Settings) -> None:
        from testbed.real.engine import Engine

        self._seed = settings.seed
        self._engine = engine = Engine(settings)
        self.config = engine.config
        self.kv_bytes_per_token = engine.model.kv_bytes_per_token
        self.hardware = engine.hardware
        self.warnings = engine.warnings
        engine.warm_up()

    def serve(self, client: Client, progress: Progress | None) -> list[ReplicaLog]:
        from testbed.real.load import LoadRun

        return [LoadRun(self._engine, client, self._seed).run(progress)]
