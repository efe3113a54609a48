"""From settings to a model on a device, the engine's limits, and runners for it."""

import gc

import torch

from testbed.config.engine import KVGroups
from testbed.config.limits import GIB, adapter_slots, resolve_limits
from testbed.config.settings import Settings
from testbed.config.speculation import Speculation
from testbed.errors import InputError
from testbed.real.compiling import try_compiling
from testbed.real.device import Device
from testbed.real.graphs import bucket_sizes
from testbed.real.lora.reading import load_adapters
from testbed.real.lora.slots import AdapterSlots
from testbed.real.memory import Peaks, profile_memory
from testbed.real.models.checking import check_kernels
from testbed.real.models.decoder import COMPILED_FROM_TOKENS
from testbed.real.models.loader import load_model
from testbed.real.runner import Runner
from testbed.real.speculation.loading import load_proposer
from testbed.real.speculation.speculator import Speculator
from testbed.real.stowing import Stowage, size_of

_TRIAL_TOKENS = 2048


class Setup:
    def __init__(self, settings: Settings, chunk_by_default: bool) -> None:
        """Raises `InputError`."""
        self._settings = settings
        self._device = device = Device.named(settings.device)
        self._peaks: Peaks | None = None
        self._slots_bytes = 0
        self._stowage: Stowage | None = None
        self.warnings: list[str] = []
        speculation = Speculation.real(settings)
        self._most_drafts = speculation.num_speculative_tokens if speculation else 0
        if speculation and settings.async_scheduling:
            self.warnings.append("Speculation turned async scheduling off: a step must know which drafts were kept.")
        with device.blaming_memory("try a smaller --model, or a 16-bit --dtype"):
            self.model, self.folder = model, _ = load_model(settings, device.torch_device)
            self._proposer = load_proposer(speculation, settings, model) if speculation else None
        self._adapters = load_adapters(settings, model)
        self.hardware = device.describe() | model.describe()
        on_triton = device.is_gpu and settings.attention_backend != "reference"
        if on_triton:
            check_kernels(model, settings.block_size, device.name)
        self._draft_block_bytes = size_of(self._proposer.allocate(1, settings.block_size)) if self._proposer else 0
        block_bytes = settings.block_size * model.kv_bytes_per_token + self._draft_block_bytes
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
            return Runner(self.model, self.config, self._graph_sizes, self._new_slots())

    def new_speculator(self) -> Speculator | None:
        """After `new_runner`."""
        with self._device.blaming_memory("lower --gpu-memory-utilization or --num-blocks"):
            return Speculator(self._proposer, self.config) if self._proposer else None

    @property
    def draft_facts(self) -> dict[str, str | float]:
        """For a run's summary. A decode is bound by reading weights, so that is what a draft costs on any device."""
        if not self._proposer:
            return {}
        step_bytes = size_of((self.model.weights.layers, self.model.weights.head))
        return {"draft_method": self._proposer.method, "draft_cost": self._proposer.draft_bytes / step_bytes}

    def vacate_device(self) -> None:
        """Once no runner is left. The next one brings the weights back."""
        gc.collect()
        if self._device.is_gpu:
            self._stowage = Stowage((self.model.weights, self._proposer and self._proposer.weights))
            torch.cuda.empty_cache()

    def _new_slots(self) -> AdapterSlots | None:
        return AdapterSlots(self.model, self._adapters, adapter_slots(self._settings)) if self._adapters else None

    def _kv_groups(self) -> KVGroups:
        """Blocks behind a window are released if every layer has it. Swapping and a proposer need whole tables."""
        settings, config = self._settings, self.model.config
        window, longest = max(config.windows), settings.max_model_len or config.max_position_embeddings
        if not 0 < window < longest:
            return KVGroups()
        if min(config.windows) and settings.preemption_mode != "swap" and not self._draft_block_bytes:
            return KVGroups(0, 1, window)
        self.warnings.append("Blocks behind the sliding window are kept, so fewer requests fit than in a simulation.")
        return KVGroups()

    def _pool_bytes(self, budget: int, seqs: int) -> int:
        """A GPU is profiled once, and the forward pass is taken to grow with the budget."""
        device, settings = self._device, self._settings
        if device.is_gpu and self._peaks is None:
            with device.blaming_memory("lower --max-num-batched-tokens or --max-num-seqs"):
                self._peaks = profile_memory(self.model, budget, seqs, settings.block_size, device.peak_bytes)
                self._slots_bytes = device.peak_bytes(self._new_slots)
        draft_logits_bytes = 4 * min(budget, seqs * self._most_drafts) * self.model.config.vocab_size
        step_bytes = self._peaks.bytes_for(budget) + draft_logits_bytes + self._slots_bytes if self._peaks else 0
        return device.pool_bytes(settings.gpu_memory_utilization, step_bytes * settings.replicas)
