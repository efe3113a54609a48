"""From settings to a model on its devices, the engine's limits, and runners for it."""

import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

from testbed.config.engine import KVGroups
from testbed.config.engines.defaults import TESTBED_DEFAULTS, real_block_size
from testbed.config.limits import resolve_limits
from testbed.config.settings import Settings
from testbed.config.speculation import Speculation, speculation_error
from testbed.real.models.decoder import COMPILED_FROM_TOKENS
from testbed.real.models.loader import find_model, with_tokenizer_eos
from testbed.real.models.shard import Shard
from testbed.real.parallel.executor import ParallelExecutor
from testbed.real.parallel.messages import Build, ProfileMemory, Vacate
from testbed.real.parallel.worker_group import WorkerGroup
from testbed.real.runner.model_runner import ModelRunner
from testbed.real.speculation.loading import load_proposer
from testbed.real.speculation.speculator import Speculator
from testbed.real.worker.compiling import try_compiling
from testbed.real.worker.device import Device
from testbed.real.worker.loaded_model import SMALLER_MODEL_HINT, LoadedModel
from testbed.real.worker.weight_offloader import total_bytes

_TRIAL_TOKENS = 2048


class Setup:
    def __init__(self, settings: Settings, chunk_by_default: bool, exchanges_kv: bool, ignores_eos: bool) -> None:
        """Other workers' processes end when it is closed or collected. Raises `InputError`."""
        self._settings, self._exchanges_kv = settings, exchanges_kv
        self.warnings: list[str] = []
        self._speculation = speculation = Speculation.real(settings)
        if speculation:
            self._check(speculation)
        self._device = Device.named(settings.device, select=settings.distributed_executor_backend != "ray")
        config, self.folder = find_model(settings, lambda own: Shard.of(own, settings).check())
        if not ignores_eos:
            config = with_tokenizer_eos(config, settings, self.folder)
        self._shard = Shard.of(config, settings)
        with ExitStack() as stack:
            self.worker_group = None
            if settings.devices_per_replica > 1:
                self.worker_group = stack.enter_context(WorkerGroup(settings, self._device))
                self._device = self.worker_group.device
            self._load()
            self._resolve(chunk_by_default)
            self.close = weakref.finalize(self, stack.pop_all().close)

    def new_runner(self) -> ModelRunner:
        build = partial(self.loaded_model.new_worker, self.config)
        if not self.worker_group:
            return ModelRunner(self.model, self.config, build())
        worker, _ = self.worker_group.together(Build(self.config), build)
        return ModelRunner(self.model, self.config, ParallelExecutor(worker, self.worker_group, self._shard))

    def new_speculator(self) -> Speculator | None:
        """After `new_runner`."""
        with self._device.reporting_oom("lower --gpu-memory-utilization or --num-blocks"):
            return Speculator(self._proposer, self.config) if self._proposer else None

    @property
    def draft_facts(self) -> dict[str, str | float]:
        """For a run's summary. A decode is bound by reading weights, so that is what a draft costs on any device."""
        if not self._proposer:
            return {}
        step_bytes = total_bytes((self.model.weights.layers, self.model.weights.head))
        return {"draft_method": self._proposer.method, "draft_cost": self._proposer.draft_bytes / step_bytes}

    def vacate_devices(self) -> None:
        """Once no runner is left. The next one brings the weights back."""
        vacate = partial(self.loaded_model.offload_weights, self._proposer and self._proposer.weights)
        if self.worker_group:
            self.worker_group.together(Vacate(), vacate)
        else:
            vacate()

    def _check(self, speculation: Speculation) -> None:
        settings, method = self._settings, speculation.method or "draft_model"
        if settings.pipeline_parallel_size > 1:
            raise speculation_error(
                "the real engine does not speculate in a pipeline. Leave out --pipeline-parallel-size."
            )
        if settings.tensor_parallel_size > 1 and method in ("medusa", "eagle"):
            raise speculation_error(f"{method} needs the model on one device. Use ngram or draft_model.")
        if self._exchanges_kv and method in ("draft_model", "eagle"):
            raise speculation_error(
                f"{method} has KV of its own, which is neither transferred nor stored. Use ngram or medusa."
            )
        if TESTBED_DEFAULTS.overridden_by(settings).async_scheduling:
            self.warnings.append("Speculation turned async scheduling off: a step must know which drafts were kept.")

    def _load(self) -> None:
        settings, device, speculation = self._settings, self._device, self._speculation
        self.loaded_model = LoadedModel(settings, device, self._shard, self.folder)
        self.model = self.loaded_model.model
        with device.reporting_oom(SMALLER_MODEL_HINT):
            self._proposer = load_proposer(speculation, settings, self.model) if speculation else None
        self._draft_block_bytes = (
            total_bytes(self._proposer.allocate(1, real_block_size(settings))) if self._proposer else 0
        )
        if self.worker_group and self.loaded_model.mesh:
            self.worker_group.join(self.loaded_model.mesh)
        self.hardware: dict[str, Any] = (
            device.describe() | self.model.describe() | {"count": settings.devices_per_replica}
        )

    def _resolve(self, chunk_by_default: bool) -> None:
        settings, model = self._settings, self.model
        self.config = config = resolve_limits(
            settings,
            model_limit=model.config.max_position_embeddings,
            engine_defaults=TESTBED_DEFAULTS,
            batch_limits=self._device.default_limits,
            chunk_by_default=chunk_by_default,
            blocks_that_fit=self._blocks_that_fit,
            block_bytes=real_block_size(settings) * model.kv_bytes_per_token + self._draft_block_bytes,
            warnings=self.warnings,
            kv_groups=self._kv_groups(),
        )
        if self.loaded_model.has_graphs and (budget := config.max_num_batched_tokens) >= COMPILED_FROM_TOKENS:
            self.warnings += filter(None, [try_compiling(model, min(budget, _TRIAL_TOKENS))])

    def _blocks_that_fit(self, budget: int, seqs: int) -> int:
        drafts = self._speculation.num_speculative_tokens if self._speculation else 0
        fit = partial(self.loaded_model.blocks_that_fit, budget, seqs, drafts, self._draft_block_bytes)
        if not self.worker_group:
            return fit()
        own, replies = self.worker_group.together(ProfileMemory(budget, seqs, drafts), fit)
        return min(own, *(reply.blocks for reply in replies))

    def _kv_groups(self) -> KVGroups:
        """Blocks behind a window are released if every layer has it, and nothing needs whole tables."""
        settings, config = self._settings, self.model.whole
        window, longest = max(config.windows), settings.max_model_len or config.max_position_embeddings
        if not 0 < window < longest:
            return KVGroups()
        needs_tables = settings.preemption_mode == "swap" or self._draft_block_bytes or self._exchanges_kv
        if min(config.windows) and not needs_tables:
            return KVGroups(0, 1, window)
        self.warnings.append("Blocks behind the sliding window are kept, so fewer requests fit than in a simulation.")
        return KVGroups()
