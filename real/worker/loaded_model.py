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
from testbed.kernels import reference
from testbed.real.lora.reading import load_adapters, shard_adapter
from testbed.real.lora.slots import AdapterSlots
from testbed.real.models.attention.libraries import attention_scratch_bytes, select_attention_libraries
from testbed.real.models.checking import check_kernels
from testbed.real.models.decoder import Model
from testbed.real.models.loader import load_weights
from testbed.real.models.shard import Shard
from testbed.real.parallel.mesh import Mesh
from testbed.real.parallel.model import ShardedModel
from testbed.real.worker.device import Device
from testbed.real.worker.graphs.sizes import NO_GRAPHS, GraphSizes
from testbed.real.worker.memory import StepMemory, profile_memory
from testbed.real.worker.weight_offloader import WeightOffloader
from testbed.real.worker.worker import Worker

SMALLER_MODEL_HINT = "try a smaller --model, or a 16-bit --dtype"


class LoadedModel:
    """Loads one rank's weights and adapters, finds how many KV blocks fit beside them, and makes its `Worker`.

    Every method may raise `InputError`. With a mesh, all ranks must make the same calls at the same time.
    """

    def __init__(self, settings: Settings, device: Device, shard: Shard, folder: Path | None) -> None:
        self._settings = settings
        self._device = device
        self._shard = shard
        self._step_memory: StepMemory | None = None
        self._adapter_slots_bytes = 0
        # A model on the same device, whose graphs need room too.
        self.draft_model: Model | None = None
        self._offloader: WeightOffloader | None = None
        self.mesh = None
        if settings.devices_per_replica > 1:
            self.mesh = Mesh(shard, device.torch_device)
        self.model = self._load_model(folder)
        # They are whole, and on the host.
        self.adapters = load_adapters(settings, self.model)
        if device.is_gpu and self.model.ops.NEEDS_STARTUP_CHECK:
            check_kernels(self.model, real_block_size(settings), device.name)
            select_attention_libraries(self.model, settings)
        # The reference kernels read values on the host.
        can_capture = device.is_gpu and self.model.ops.NAME != reference.NAME
        self.has_graphs = can_capture and not settings.enforce_eager
        # Kernels that the flag names are not replaced.
        if self.has_graphs and not self.mesh and not settings.attention_backend:
            # It imports Triton, which only a GPU needs.
            from testbed.real.worker.fusing import product_candidates, try_fusing

            try_fusing(self.model, real_block_size(settings), product_candidates(device.torch_device))

    def blocks_that_fit(self, budget: int, seqs: int, drafts: int = 0, more_block_bytes: int = 0) -> int:
        """Returns how many KV blocks fit beside a step of `budget` tokens and `seqs` sequences.

        Each sequence may have so many `drafts`, and a drafter's cache adds `more_block_bytes` to each block.
        """
        settings = self._settings
        utilization = real_memory_utilization(settings)
        if self._device.is_gpu:
            pool_bytes = self._device.pool_bytes(utilization, self._step_bytes(budget, seqs, drafts))
        else:
            # The ranks share the host's memory.
            pool_bytes = self._device.pool_bytes(utilization, 0) // settings.devices_per_replica
        block_bytes = real_block_size(settings) * self.model.kv_bytes_per_token + more_block_bytes
        return pool_bytes // block_bytes

    def new_worker(self, config: EngineConfig) -> Worker:
        """Allocates a KV pool and captures the graphs, after bringing back any weights that were offloaded."""
        pool_bytes = config.num_blocks * config.block_size * self.model.kv_bytes_per_token
        if pool_bytes > self._device.memory_bytes:
            raise InputError(f"--num-blocks asks for {pool_bytes / GIB:,.1f} GiB, more than the device has. Lower it.")
        graph_sizes = self._graph_sizes(config.max_num_batched_tokens, config.max_num_seqs, config.draft_tokens)
        with self._device.reporting_oom("lower --gpu-memory-utilization or --num-blocks, or pass --enforce-eager"):
            if self._offloader:
                self._offloader.restore()
            return Worker(self.model, config, graph_sizes, self._new_adapter_slots())

    def offload_weights(self, *more_weights: Any) -> None:
        """Moves a GPU's weights to the host until the next `new_worker`. No worker may be left."""
        gc.collect()
        if self._device.is_gpu:
            self._offloader = WeightOffloader((self.model.weights, *more_weights))
            torch.cuda.empty_cache()

    def _graph_sizes(self, budget: int, seqs: int, drafts: int) -> GraphSizes:
        if not self.has_graphs:
            return NO_GRAPHS
        return GraphSizes.under_limits(budget, seqs, drafts).usable_by(self.model)

    def _load_model(self, folder: Path | None) -> Model:
        settings = self._settings
        if self._device.is_gpu:
            # An earlier engine, such as the tuner's last trial, may be garbage that still holds the GPU. And a tensor
            # that was placed in its cached KV pool would keep all of that from the driver.
            gc.collect()
            torch.cuda.empty_cache()
        with self._device.reporting_oom(SMALLER_MODEL_HINT):
            weights, ops = load_weights(settings, self._shard, folder, self._device.torch_device)
        if self.mesh:
            return ShardedModel(self.mesh, weights, ops, settings.enforce_eager, settings.kv_cache_dtype)
        return Model(self._shard.config, weights, ops, settings.enforce_eager, settings.kv_cache_dtype)

    def _step_bytes(self, budget: int, seqs: int, drafts: int) -> int:
        """Returns what steps and graphs need of a GPU beside the weights and the pool. Only the first call profiles."""
        device = self._device
        if self._step_memory is None:
            block_size = real_block_size(self._settings)
            with device.reporting_oom("lower --max-num-batched-tokens or --max-num-seqs"):
                self._step_memory = profile_memory(self.model, budget, seqs, block_size, device.peak_bytes)
                self._adapter_slots_bytes = device.peak_bytes(self._new_adapter_slots)
        draft_logits_bytes = torch.float32.itemsize * min(budget, seqs * drafts) * self.model.config.vocab_size
        graph_bytes = self._graph_sizes(budget, seqs, drafts).memory_bytes(self.model, self._step_memory)
        if self.draft_model and self.has_graphs:
            # It is smaller, so the model's activations bound its own.
            graph_bytes += GraphSizes.under_limits(budget, seqs, 0).memory_bytes(self.draft_model, self._step_memory)
        forward_bytes = self._step_memory.bytes_for(budget) + attention_scratch_bytes(self.model, budget)
        return forward_bytes + draft_logits_bytes + self._adapter_slots_bytes + graph_bytes

    def _new_adapter_slots(self) -> AdapterSlots | None:
        if not self.adapters:
            return None
        sharded = {name: shard_adapter(adapter, self._shard) for name, adapter in self.adapters.items()}
        return AdapterSlots(self.model, sharded, adapter_slots(self._settings))
