"""From settings to a model on its devices, the engine's limits, and runners for it."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import ceil
from typing import Any

from testbed.config.engine import KVGroups
from testbed.config.engines.defaults import TESTBED_DEFAULTS, real_block_size
from testbed.config.limits import resolve_limits
from testbed.config.settings import Settings
from testbed.config.speculation import Speculation, speculation_error
from testbed.real.models.attention.base import Feature, require_feature
from testbed.real.models.config import ModelConfig
from testbed.real.models.decoder import COMPILED_FROM_TOKENS
from testbed.real.models.loader import find_model, with_tokenizer_eos
from testbed.real.models.shard import Shard
from testbed.real.models.widening import widening_notices
from testbed.real.parallel.executor import ParallelExecutor
from testbed.real.parallel.messages import BuildWorker, OffloadWeights, ProfileMemory
from testbed.real.parallel.worker_group import WorkerGroup
from testbed.real.runner.model_runner import ModelRunner
from testbed.real.speculation.loading import load_proposer
from testbed.real.speculation.proposer import Proposer
from testbed.real.speculation.speculator import Speculator
from testbed.real.worker.compiling import try_compiling
from testbed.real.worker.device import Device
from testbed.real.worker.loaded_model import SMALLER_MODEL_HINT, LoadedModel
from testbed.real.worker.threads import thread_budget, using_threads
from testbed.real.worker.weight_offloader import total_bytes

_COMPILE_TRIAL_TOKENS = 2048


class EngineSetup:
    """The parts of an engine that outlast `sleep`: the loaded model, its workers and its limits."""

    def __init__(
        self,
        settings: Settings,
        chunk_by_default: bool,
        has_connector: bool,
        ignores_eos: bool,
        reserved_bytes: Callable[[Device], int],
    ) -> None:
        """Loads the model. Other workers' processes end when this is closed or collected. Raises `InputError`.

        `reserved_bytes` returns what the KV pool must leave of a device for the connector.
        """
        self._reserved_bytes = reserved_bytes
        self._settings = settings
        self._has_connector = has_connector
        self.warnings: list[str] = []
        self._speculation = speculation = Speculation.real(settings)
        if speculation:
            self._check_speculation(speculation)
        self._device = Device.named(settings.device, select=settings.distributed_executor_backend != "ray")
        config, self.folder = find_model(settings, self._check_model)
        if not ignores_eos:
            config = with_tokenizer_eos(config, settings, self.folder)
        self._shard = Shard.of(config, settings)
        self.num_threads = thread_budget(settings, self._device, settings.devices_per_replica)
        with ExitStack() as stack:
            self.worker_group = None
            if settings.devices_per_replica > 1:
                self.worker_group = stack.enter_context(WorkerGroup(settings, self._device, self.num_threads))
                self._device = self.worker_group.device
                self.num_threads = self.worker_group.rank_0_threads
            with using_threads(self.num_threads):
                self._load_model()
                self._resolve_limits(chunk_by_default)
            self.close = weakref.finalize(self, stack.pop_all().close)

    def new_runner(self) -> ModelRunner:
        build = partial(self.loaded_model.new_worker, self.config)
        if not self.worker_group:
            return ModelRunner(self.model, self.config, build())
        worker, _ = self.worker_group.collective_rpc(BuildWorker(self.config), build)
        return ModelRunner(self.model, self.config, ParallelExecutor(worker, self.worker_group, self._shard))

    def new_speculator(self) -> Speculator | None:
        """Allocates the proposer's cache, if the engine speculates. Call it after `new_runner`."""
        if not self._proposer:
            return None
        with self._device.reporting_oom("lower --gpu-memory-utilization or --num-blocks"):
            return Speculator(self._proposer, self.config, self.loaded_model.has_graphs)

    def describe_drafts(self) -> dict[str, str | float]:
        """Returns the method and a draft's cost, for a run's summary.

        A decode is bound by reading weights, so on any device the cost is the share of them that a draft reads.
        """
        if not self._proposer:
            return {}
        step_bytes = total_bytes(self.model.weights.read_each_step)
        return {"draft_method": self._proposer.method, "draft_cost": self._proposer.draft_bytes / step_bytes}

    def offload_weights(self) -> None:
        """Moves the weights to the host, once no runner is left. The next runner brings them back."""
        if self._proposer:
            self._proposer.drop_graphs()
        offload = partial(self.loaded_model.offload_weights, self._proposer and self._proposer.weights)
        if self.worker_group:
            self.worker_group.collective_rpc(OffloadWeights(), offload)
        else:
            offload()

    def _check_model(self, config: ModelConfig) -> None:
        """Refuses a layout or a feature that the model rules out. Raises `InputError`."""
        Shard.of(config, self._settings).check()
        if self._settings.lora_modules:
            require_feature(config.attention, Feature.LORA)
        if self._has_connector:
            require_feature(config.attention, Feature.KV_TRANSFER)

    def _check_speculation(self, speculation: Speculation) -> None:
        """Refuses a method that the layout rules out. Raises `InputError`."""
        settings = self._settings
        method = speculation.method or "draft_model"
        if settings.pipeline_parallel_size > 1:
            raise speculation_error(
                "the real engine does not speculate in a pipeline. Leave out --pipeline-parallel-size."
            )
        if settings.tensor_parallel_size > 1 and method in ("medusa", "eagle"):
            raise speculation_error(f"{method} needs the model on one device. Use ngram or draft_model.")
        if self._has_connector and method in ("draft_model", "eagle"):
            raise speculation_error(
                f"{method} has KV of its own, which is neither transferred nor stored. Use ngram or medusa."
            )
        if TESTBED_DEFAULTS.overridden_by(settings).async_scheduling:
            self.warnings.append("Speculation turned async scheduling off: a step must know which drafts were kept.")

    def _load_model(self) -> None:
        settings = self._settings
        device = self._device
        self.loaded_model = LoadedModel(settings, device, self._shard, self.folder)
        self.model = self.loaded_model.model
        self.warnings += widening_notices(settings, self._shard.whole, self.model.dtype)
        self._proposer: Proposer | None = None
        self._draft_block_bytes = 0
        if self._speculation:
            with device.reporting_oom(SMALLER_MODEL_HINT):
                self._proposer = load_proposer(self._speculation, settings, self.model)
            self.loaded_model.draft_model = self._proposer.captured_model
            self._draft_block_bytes = total_bytes(self._proposer.allocate(1, real_block_size(settings)))
        if self.worker_group and self.loaded_model.mesh:
            self.worker_group.join(self.loaded_model.mesh)
        self.hardware: dict[str, Any] = (
            device.describe() | self.model.describe() | {"count": settings.devices_per_replica}
        )

    def _resolve_limits(self, chunk_by_default: bool) -> None:
        settings = self._settings
        model = self.model
        self.config = resolve_limits(
            settings,
            model_limit=model.config.max_position_embeddings,
            engine_defaults=TESTBED_DEFAULTS,
            batch_limits=self._device.default_limits(settings),
            chunk_by_default=chunk_by_default,
            blocks_that_fit=self._blocks_that_fit,
            block_bytes=real_block_size(settings) * model.kv_bytes_per_token + self._draft_block_bytes,
            warnings=self.warnings,
            kv_groups=self._kv_groups(),
        )
        token_budget = self.config.max_num_batched_tokens
        if self.config.max_prompt_tokens < self.config.max_model_len - 1:
            self.warnings.append(
                f"Without chunked prefill a prompt must fit one step: any above {token_budget} tokens is rejected."
            )
        if self.loaded_model.has_graphs and token_budget >= COMPILED_FROM_TOKENS:
            try_compiling(model, min(token_budget, _COMPILE_TRIAL_TOKENS))

    def _blocks_that_fit(self, budget: int, seqs: int) -> int:
        """Returns the KV blocks that every rank has room for, beside a step of that many tokens and requests."""
        drafts = self._speculation.num_speculative_tokens if self._speculation else 0
        fit = partial(self.loaded_model.blocks_that_fit, budget, seqs, drafts, self._draft_block_bytes)
        if not self.worker_group:
            block_bytes = real_block_size(self._settings) * self.model.kv_bytes_per_token
            return max(0, fit() - ceil(self._reserved_bytes(self._device) / block_bytes))
        local_blocks, replies = self.worker_group.collective_rpc(ProfileMemory(budget, seqs, drafts), fit)
        return min(local_blocks, *(reply.blocks for reply in replies))

    def _kv_groups(self) -> KVGroups:
        """Returns groups that release blocks behind a window, if every layer has it and nothing needs whole tables."""
        settings = self._settings
        config = self.model.whole
        window = max(config.windows)
        max_model_len = settings.max_model_len or config.max_position_embeddings
        if not 0 < window < max_model_len:
            return KVGroups()
        needs_tables = settings.preemption_mode == "swap" or self._draft_block_bytes or self._has_connector
        if min(config.windows) and not needs_tables:
            return KVGroups(0, 1, window)
        self.warnings.append("Blocks behind the sliding window are kept, so fewer requests fit than in a simulation.")
        return KVGroups()
