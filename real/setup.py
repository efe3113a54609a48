"""From settings to a model on a device, the engine's limits, and runners for it."""

import gc

import torch

from testbed.config.engine import KVGroups
from testbed.config.limits import GIB, resolve_limits
from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.real.compiling import try_compiling
from testbed.real.device import Device
from testbed.real.graphs import bucket_sizes
from testbed.real.memory import Peaks, profile_memory
from testbed.real.models.checking import check_kernels
from testbed.real.models.decoder import COMPILED_FROM_TOKENS
from testbed.real.models.loader import load_model
from testbed.real.runner import Runner
from testbed.real.stowing import Stowage

_TRIAL_TOKENS = 2048


class Setup:
    def __init__(self, settings: Settings, chunk_by_default: bool) -> None:
        """Raises `InputError`."""
        self._settings = settings
        self._device = device = Device.named(settings.device)
        self._peaks: Peaks | None = None
        self._stowage: Stowage | None = None
        self.warnings: list[str] = []
        with device.blaming_memory("try a smaller --model, or a 16-bit --dtype"):
            self.model, self.folder = model, _ = load_model(settings, device.torch_device)
        self.hardware = device.describe() | model.describe()
        on_triton = device.is_gpu and settings.attention_backend != "reference"
        if on_triton:
            check_kernels(model, settings.block_size, device.name)
        block_bytes = settings.block_size * model.kv_bytes_per_token
        self.config = config = resolve_limits(
            settings,
            model_limit=model.config.max_position_embeddings,
            defaults=device.default_limits,
            chunk_by_default=chunk_by_default,
            blocks_that_fit=lambda budget, seqs: self._pool_bytes(budget, seqs) // (settings.replicas * block_bytes),
            block_bytes=block_bytes,
            warnings=self.warnings,
            kv_groups=self._kv_groups(),
        )
        pool_bytes = settings.replicas * config.num_blocks * block_bytes
        if pool_bytes > (device.pool_bytes(1.0, 0) if device.is_gpu else device.memory_bytes):
            raise InputError(f"--num-blocks asks for {pool_bytes / GIB:,.1f} GiB, more than the device has. Lower it.")
        # The reference back end reads lengths on the host, which a graph cannot.
        self._graph_sizes = bucket_sizes(config) if on_triton and not settings.enforce_eager else []
        if self._graph_sizes and (budget := config.max_num_batched_tokens) >= COMPILED_FROM_TOKENS:
            self.warnings += filter(None, [try_compiling(model, min(budget, _TRIAL_TOKENS))])

    def new_runner(self) -> Runner:
        with self._device.blaming_memory("lower --gpu-memory-utilization or --num-blocks, or pass --enforce-eager"):
            if self._stowage:
                self._stowage.restore()
            return Runner(self.model, self.config, self._graph_sizes)

    def vacate_device(self) -> None:
        """Once no runner is left. The next one brings the weights back."""
        gc.collect()
        if self._device.is_gpu:
            self._stowage = Stowage(self.model.weights)
            torch.cuda.empty_cache()

    def _kv_groups(self) -> KVGroups:
        """Blocks behind a window are released if every layer has it. Swapping needs a request's whole table."""
        settings, config = self._settings, self.model.config
        window, longest = max(config.windows), settings.max_model_len or config.max_position_embeddings
        if not 0 < window < longest:
            return KVGroups()
        if min(config.windows) and settings.preemption_mode != "swap":
            return KVGroups(0, 1, window)
        self.warnings.append("Blocks behind the sliding window are kept, so fewer requests fit than in a simulation.")
        return KVGroups()

    def _pool_bytes(self, budget: int, seqs: int) -> int:
        """A GPU is profiled once, and the forward pass is taken to grow with the budget."""
        device, settings = self._device, self._settings
        if device.is_gpu and self._peaks is None:
            with device.blaming_memory("lower --max-num-batched-tokens or --max-num-seqs"):
                self._peaks = profile_memory(self.model, budget, seqs, settings.block_size, device.peak_bytes)
        step_bytes = self._peaks.bytes_for(budget) * settings.replicas if self._peaks else 0
        return device.pool_bytes(settings.gpu_memory_utilization, step_bytes)
