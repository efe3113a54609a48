"""The real engine, as the server's core drives it."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import torch

from testbed.config.engines.defaults import real_memory_utilization
from testbed.config.pools import Role
from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.policy.core.output import SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.output_processor import RequestState
from testbed.real.runner.pooling import embedding_of
from testbed.real.structured.grammars import Grammars, constraint_for, fault_of
from testbed.real.worker.device import Device
from testbed.serving.answers import SiblingRequests
from testbed.serving.params import SamplingParams
from testbed.serving.server.engine.interface import DeviceAssignment
from testbed.serving.server.engine.messages import EngineCoreReady

if TYPE_CHECKING:
    from testbed.real.structured.matching import Grammar


def _seated(settings: Settings, seat: DeviceAssignment) -> tuple[Settings, list[str]]:
    """Takes its share of this machine's devices, or of its cores. Raises `InputError`."""
    own = settings.devices_per_replica
    if seat.devices == own or settings.distributed_executor_backend == "ray":
        return settings, []
    if not (device := Device.named(settings.device, select=False)).is_gpu:
        torch.set_num_threads(max(1, torch.get_num_threads() * own // seat.devices))
        return settings, [
            "The replicas share this CPU. Their routing and hits are a fleet's, but their latencies are not."
        ]
    first, present = device.torch_device.index + seat.first_device, torch.cuda.device_count()
    if first + own <= present:
        return settings.replace(device=f"cuda:{first}"), []
    if own > 1 or not settings.num_blocks:
        raise InputError(
            f"Replica {seat.replica} needs GPUs up to cuda:{first + own - 1}, and torch sees {present}. "
            "Run fewer. Replicas of one GPU each can share GPUs if --num-blocks sizes their pools."
        )
    return settings.replace(device=f"cuda:{first % present}"), [
        "Replicas share GPUs, so their latencies are not a fleet's."
    ]


class ServedModel:
    def __init__(self, settings: Settings, role: Role, seat: DeviceAssignment) -> None:
        """Raises `InputError`."""
        settings, warnings = _seated(settings, seat)
        self._engine = engine = Engine(settings, role, seat.replica)
        engine.warm_up()
        self._direct = engine.exchange.direct if engine.exchange else None
        self.ready = EngineCoreReady(
            config=engine.config,
            gpu_memory_utilization=real_memory_utilization(settings),
            vocab_size=engine.model.config.vocab_size,
            device=engine.hardware["device"],
            folder=str(engine.folder) if engine.folder else None,
            reads_priority=engine.choices.read_priority,
            warnings=engine.warnings + warnings,
            kv_address=self._direct.address if self._direct else None,
            engine_info=engine.facts(),
            step_weights=[] if engine.choices.are_built_in else engine.step_times.weights,
        )
        self.alarms: Sequence[int] = [engine.worker_group.alarm.fileno()] if engine.worker_group else []
        self.free_held_blocks, self.new_run = engine.free_held_blocks, engine.reset
        self.page_in = engine.page_in
        self.abort, self.reset_prefix_cache = engine.abort, engine.reset
        self.sleep, self.wake_up = engine.sleep, engine.wake_up
        self.compile, self.error = Grammars(engine, settings.tokenizer).compile, fault_of

    @property
    def scheduler(self) -> Scheduler:
        return self._engine.scheduler

    @property
    def tally(self) -> Counter[str]:
        return self._engine.tally

    def front_end_ns(self, prompt_tokens: int) -> int:
        return 0

    def add(
        self,
        family: SiblingRequests,
        params: SamplingParams,
        now_ns: int,
        grammar: "Grammar | None" = None,
        pools: bool = False,
        kv: Sequence[bytes] | None = None,
    ) -> list[RequestState]:
        generations = [RequestState(*own, params, index=index, pools=pools) for index, own in enumerate(family)]
        if grammar:
            for generation in generations:
                generation.constraint = constraint_for(grammar, generation)
        if kv and self._direct:
            self._direct.hand_to(generations[0].request, kv)
        self._engine.add(generations[0], now_ns, generations[1:])
        return generations

    def pull(self, request: Request, address: str) -> Future[list[bytes]]:
        assert self._engine.exchange
        return self._engine.exchange.pull(request, address)

    def check(self) -> None:
        if self._engine.worker_group:
            self._engine.worker_group.check()

    def embedding(self, answer: RequestState) -> bytes:
        return embedding_of(answer).tobytes()

    def step(self) -> tuple[SchedulerOutput, int, Iterable[Request]]:
        plan, end_ns, _ = self._engine.step(time.monotonic_ns(), time.monotonic_ns)
        return plan, end_ns, (*plan.decode_batch, *plan.receivers)
