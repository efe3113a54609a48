"""Real engines in processes of their own, behind a router: for a server, and as a back end."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from testbed.config.pools import Role, real_pools_of
from testbed.config.settings import Settings
from testbed.policy.plugins.registry import PolicySpecs
from testbed.results.records import Period
from testbed.serving.scratch import scratch_folder
from testbed.serving.server.engine.fleet import Fleet, ReplicaGroup
from testbed.serving.server.engine.fleet_load import FleetLoad
from testbed.serving.server.engine.interface import DeviceAssignment, ServedEngine
from testbed.serving.structured import StructuredOutputsParams, grammar_text
from testbed.serving.token_prompts import TokenPrompts
from testbed.studies.backends.base import BackendResult, Progress, measured_figures, prompt_text_of
from testbed.workload.client import Client

_HOST_MEMORY = Path("/dev/shm")


@contextmanager
def real_fleet(settings: Settings) -> Iterator[Fleet]:
    """Its engines are still starting. Raises `InputError`."""
    with ExitStack() as stack:
        if settings.kv_tier == "shared" and not settings.kv_tier_dir:
            where = _HOST_MEMORY if _HOST_MEMORY.is_dir() else None
            settings = settings.replace(kv_tier_dir=str(stack.enter_context(scratch_folder("kv", where))))
        sides = [
            ReplicaGroup(own.role, own.settings, partial(_engine, own.settings, own.role))
            for own in real_pools_of(settings)
        ]
        yield stack.enter_context(closing(Fleet(sides)))


def _engine(settings: Settings, role: Role, seat: DeviceAssignment) -> ServedEngine:
    from testbed.real.served import ServedModel

    return ServedModel(settings, role, seat)


class RealFleetBackend:
    """It must be closed."""

    name = "real"

    def __init__(self, settings: Settings) -> None:
        shape = settings.structured_outputs
        self._grammar = None if shape is None else grammar_text(StructuredOutputsParams.of(shape).format())
        with ExitStack() as stack:
            self.fleet = fleet = stack.enter_context(real_fleet(settings))
            self._ready = ready = fleet.wait_until_ready()
            self.limits, self.warnings, self.choices = (
                asdict(ready.config),
                ready.warnings,
                PolicySpecs.of(fleet.groups[-1].settings),
            )
            self._text = prompt_text_of(
                settings, Path(ready.folder) if ready.folder else None, ready.config, self.warnings
            )
            self._facts = next(fleet.serving(fleet.groups[-1].role)).ready.engine_info
            self.kv_bytes_per_token = self._facts["kv_bytes_per_token"]
            self.hardware = self._facts["hardware"] | {"count": sum(own.devices for own in fleet.serving())}
            self.close = stack.pop_all().close

    def serve(self, client: Client, seed: int, progress: Progress | None) -> BackendResult:
        prompts = TokenPrompts(client.workload, self._ready.vocab_size, self._ready.config, seed, self._text)
        logs = (run := FleetLoad(self.fleet, client, prompts, seed, self._grammar)).run(progress)
        figures = measured_figures(run.tally, self._ready.config, self._facts)
        periods = [Period(number, "serving", 0, run.last_ns) for number in self.fleet.replicas]
        return BackendResult(logs, periods, figures, run.warnings, list(map(self._described, self.fleet.groups)))

    def _described(self, side: ReplicaGroup) -> dict[str, Any]:
        first, *_ = replicas = list(self.fleet.serving(side.role))
        sizes = {"role": side.role, "replicas": len(replicas), **first.ready.engine_info["hardware"]}
        return sizes | {
            "engine": asdict(first.ready.config),
            "work": first.ready.engine_info["work"],
            "replica_ids": [own.id for own in replicas],
        }
