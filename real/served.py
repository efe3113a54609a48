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
from testbed.real.connectors.base import Entry
from testbed.real.connectors.mover import ConnectorMover
from testbed.real.engine import Engine
from testbed.real.output_processor import RequestState
from testbed.real.runner.pooling import embedding_of
from testbed.real.structured.grammars import GrammarManager, constraint_for, grammar_error
from testbed.real.worker.device import Device
from testbed.real.worker.threads import thread_budget
from testbed.serving.answers import SiblingRequests
from testbed.serving.params import SamplingParams
from testbed.serving.server.engine.interface import DeviceAssignment, KVMover
from testbed.serving.server.engine.messages import EngineCoreReady

if TYPE_CHECKING:
    from testbed.real.structured.matching import Grammar


def _apply_assignment(settings: Settings, assignment: DeviceAssignment, warnings: list[str]) -> Settings:
    """Takes the replica's share of this machine's GPUs or cores, and returns settings for it. Raises `InputError`."""
    num_devices = settings.devices_per_replica
    if assignment.devices == num_devices or settings.distributed_executor_backend == "ray":
        return settings
    device = Device.named(settings.device, select=False)
    if not device.is_gpu:
        warnings.append(
            "The replicas share this CPU. Their routing and hits are a fleet's, but their latencies are not."
        )
        return _with_share_of_threads(settings, device, assignment.devices)
    first_gpu = device.torch_device.index + assignment.first_device
    last_gpu = first_gpu + num_devices - 1
    num_gpus = torch.cuda.device_count()
    if last_gpu < num_gpus:
        return settings.replace(device=f"cuda:{first_gpu}")
    if num_devices > 1 or not settings.num_blocks:
        raise InputError(
            f"Replica {assignment.replica} needs GPUs up to cuda:{last_gpu}, and torch sees {num_gpus}. "
            "Run fewer. Replicas of one GPU each can share GPUs if --num-blocks sizes their pools."
        )
    warnings.append("Replicas share GPUs, so their latencies are not a fleet's.")
    return settings.replace(device=f"cuda:{first_gpu % num_gpus}")


def _with_share_of_threads(settings: Settings, device: Device, all_workers: int) -> Settings:
    """Returns settings for one replica's part of the threads of `all_workers`. Raises `InputError`."""
    own_workers = settings.devices_per_replica
    # A replica that an autoscaler adds must start even if the others have all the threads.
    checked_workers = all_workers if settings.autoscale == "none" else own_workers
    budget = thread_budget(settings, device, checked_workers)
    share = own_workers * max(1, budget // all_workers)
    if settings.num_threads is not None:
        return settings.replace(num_threads=share)
    # The default then follows. Unlike the flag, it may be more than there are cores.
    torch.set_num_threads(share)
    return settings


class ServedModel:
    """Adapts `Engine` to the server's `WeightedEngine` interface, which documents these methods."""

    mover: KVMover

    def __init__(self, settings: Settings, role: Role, assignment: DeviceAssignment) -> None:
        """Loads the model and warms it up. Raises `InputError`."""
        warnings: list[str] = []
        settings = _apply_assignment(settings, assignment, warnings)
        self._engine = engine = Engine(settings, role, assignment.replica)
        # This process has no other use for torch, so no step need set them.
        torch.set_num_threads(engine.threads.max_threads)
        engine.warm_up()
        self._direct = engine.connector.direct if engine.connector else None
        if engine.connector and settings.migration != "none":
            self.mover = ConnectorMover(engine.connector, engine.config.block_size)
        self.ready = EngineCoreReady(
            config=engine.config,
            gpu_memory_utilization=real_memory_utilization(settings),
            vocab_size=engine.model.config.vocab_size,
            device=engine.hardware["device"],
            folder=str(engine.folder) if engine.folder else None,
            reads_priority=engine.policy_specs.read_priority,
            warnings=engine.warnings + warnings,
            kv_address=self._direct.address if self._direct else None,
            engine_info=engine.describe(),
            step_weights=engine.step_times.weights if engine.policy_specs.may_predict_in_fleet else [],
        )
        self.alarms: Sequence[int] = [engine.worker_group.failure_socket.fileno()] if engine.worker_group else []
        self.abort = engine.abort
        self.free_held_blocks = engine.free_held_blocks
        self.new_run = engine.reset
        self.reset_prefix_cache = engine.reset
        self.page_in = engine.page_in
        self.sleep = engine.sleep
        self.wake_up = engine.wake_up
        self.compile = GrammarManager(engine, settings.tokenizer).compile
        self.error = grammar_error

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
        kv: Sequence[Entry] | None = None,
    ) -> list[RequestState]:
        states = []
        for index, (request, token_ids) in enumerate(family):
            state = RequestState(request, token_ids, params, index=index, pools=pools)
            if grammar:
                state.constraint = constraint_for(grammar, state)
            states.append(state)
        first, *forks = states
        if kv and self._direct:
            self._direct.hand_to(first.request, kv)
        self._engine.add(first, now_ns, forks)
        return states

    def pull(self, request: Request, address: str) -> Future[list[Entry]]:
        assert self._engine.connector
        return self._engine.connector.pull(request, address)

    def check(self) -> None:
        if self._engine.worker_group:
            self._engine.worker_group.check()

    def embedding(self, answer: RequestState) -> bytes:
        return embedding_of(answer).tobytes()

    def step(self) -> tuple[SchedulerOutput, int, Iterable[Request]]:
        plan, end_ns, _ = self._engine.step(time.monotonic_ns(), time.monotonic_ns)
        return plan, end_ns, (*plan.decode_batch, *plan.receivers)
