"""What one process keeps on its device: its part of the model and the adapters. It sizes and makes its worker."""

import gc
from pathlib import Path
from typing import Any

import torch

from testbed.config.engine import EngineConfig
from testbed.config.engines.defaults import real_block_size, real_memory_utilization
from testbed.config.limits import adapter_slots
from testbed.config.settings import Settings
from testbed.config.units import GIB
from testbed.errors import InputError
from testbed.real.lora.reading import load_adapters, part_of
from testbed.real.lora.slots import AdapterSlots
from testbed.real.models.checking import check_kernels
from testbed.real.models.decoder import Model
from testbed.real.models.loader import load_weights
from testbed.real.models.shard import Shard
from testbed.real.parallel.mesh import Mesh
from testbed.real.parallel.model import ShardedModel
from testbed.real.worker.device import Device
from testbed.real.worker.graph_runner import bucket_sizes
from testbed.real.worker.memory import Peaks, profile_memory
from testbed.real.worker.weight_offloader import WeightOffloader
from testbed.real.worker.worker import Worker

SMALLER_MODEL_HINT = "try a smaller --model, or a 16-bit --dtype"


class LoadedModel:
    """Everything here raises `InputError`. With a mesh, all ranks must make the same calls at the same time."""

    def __init__(self, settings: Settings, device: Device, shard: Shard, folder: Path | None) -> None:
        self._settings, self._device, self._shard = settings, device, shard
        self._peaks: Peaks | None = None
        self._slots_bytes = 0
        self._offloader: WeightOffloader | None = None
        self.mesh = Mesh(shard, device.torch_device) if settings.devices_per_replica > 1 else None
        with device.reporting_oom(SMALLER_MODEL_HINT):
            weights, ops = load_weights(settings, shard, folder, device.torch_device)
        options = weights, ops, settings.enforce_eager, settings.kv_cache_dtype
        self.model = ShardedModel(self.mesh, *options) if self.mesh else Model(shard.config, *options)
        # They are whole, and on the host.
        self.adapters = load_adapters(settings, self.model)
        if device.is_gpu and ops.NEEDS_STARTUP_CHECK:
            check_kernels(self.model, real_block_size(settings), device.name)
        can_capture = device.is_gpu and self.model.supports_graphs and shard.stages == 1
        self.has_graphs = can_capture and not settings.enforce_eager

    def blocks_that_fit(self, budget: int, seqs: int, drafts: int = 0, more_block_bytes: int = 0) -> int:
        """A GPU is profiled once, and the forward pass is taken to grow with the budget."""
        device, settings, model = self._device, self._settings, self.model
        if device.is_gpu and self._peaks is None:
            with device.reporting_oom("lower --max-num-batched-tokens or --max-num-seqs"):
                self._peaks = profile_memory(model, budget, seqs, real_block_size(settings), device.peak_bytes)
                self._slots_bytes = device.peak_bytes(self._new_slots)
        draft_logits_bytes = 4 * min(budget, seqs * drafts) * model.config.vocab_size
        step_bytes = self._peaks.bytes_for(budget) + draft_logits_bytes + self._slots_bytes if self._peaks else 0
        pool_bytes = device.pool_bytes(real_memory_utilization(settings), step_bytes)
        if not device.is_gpu:
            pool_bytes //= settings.devices_per_replica
        return pool_bytes // (real_block_size(settings) * model.kv_bytes_per_token + more_block_bytes)

    def new_worker(self, config: EngineConfig) -> Worker:
        device = self._device
        pool_bytes = config.num_blocks * config.block_size * self.model.kv_bytes_per_token
        if pool_bytes > device.memory_bytes:
            raise InputError(f"--num-blocks asks for {pool_bytes / GIB:,.1f} GiB, more than the device has. Lower it.")
        with device.reporting_oom("lower --gpu-memory-utilization or --num-blocks, or pass --enforce-eager"):
            if self._offloader:
                self._offloader.restore()
            return Worker(self.model, config, bucket_sizes(config) if self.has_graphs else [], self._new_slots())

    def offload_weights(self, *more_weights: Any) -> None:
        """Once no worker is left. The next one brings the weights back."""
        gc.collect()
        if self._device.is_gpu:
            self._offloader = WeightOffloader((self.model.weights, *more_weights))
            torch.cuda.empty_cache()

    def _new_slots(self) -> AdapterSlots | None:
        own = {name: part_of(adapter, self._shard) for name, adapter in self.adapters.items()}
        return AdapterSlots(self.model, own, adapter_slots(self._settings)) if own else None
