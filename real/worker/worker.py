"""One device's part in a step: its KV pool, its copy of the block tables, and the forward pass."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.kernels.interface import HostLengths
from testbed.real.lora.slots import AdapterSlots
from testbed.real.models.decoder import Model
from testbed.real.runner.inputs import InputShape, StepInputs
from testbed.real.runner.persistent_batch import table_shape
from testbed.real.worker.block_copies import copy_blocks
from testbed.real.worker.executor import Executor, StepResult, WorkerStep
from testbed.real.worker.graphs.runner import GraphRunner
from testbed.real.worker.graphs.sizes import NO_GRAPHS, GraphSizes
from testbed.real.worker.input_buffers import HostInputBuffers, InputBuffers
from testbed.real.worker.stopwatch import Stopwatch
from testbed.real.worker.transfers import upload, upload_tensor


class Worker(Executor):
    """Runs forward passes on one device. By itself, it is the executor of an engine that has no other."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        config: EngineConfig,
        graph_sizes: GraphSizes = NO_GRAPHS,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self._model = model
        self._config = config
        self.device = model.device
        self._adapters = adapters
        self.kv_copies = Stopwatch()
        self.kv = model.allocate_kv(config.num_blocks, config.block_size)

        num_rows, table_width = table_shape(config)
        max_tokens = min(config.max_num_batched_tokens, num_rows * config.max_model_len)
        max_padded = max(graph_sizes.decodes, default=0)
        self.input_size = InputShape(max(max_tokens, max_padded), max(num_rows, max_padded)).size
        # Padded steps on a CPU rehearse a GPU's, and so take its kind of buffers.
        is_plain_cpu = model.device.type == "cpu" and not graph_sizes.largest
        buffers_class = HostInputBuffers if is_plain_cpu else InputBuffers
        self._buffers = buffers_class((num_rows, table_width), self.input_size, model.device)

        max_logits = 0
        if model.config.has_head:
            max_logits = min(max_tokens, num_rows * (1 + config.draft_tokens))
        logits = model.allocate_logits(max_logits)
        self._logits_buffer = lru_cache(64)(lambda count: logits[:count])

        self._graphs = None
        if graph_sizes.largest:
            self._graphs = GraphRunner(model, self.kv, config, graph_sizes, self._buffers)

    def padded_size(self, decodes: int) -> int | None:
        if not self._graphs:
            return None
        return self._graphs.decodes.size_for(decodes)

    def submit(self, step: WorkerStep) -> Callable[[], StepResult]:
        return partial(self.compute, step)

    def compute(self, step: WorkerStep) -> StepResult:
        """Moves the step's blocks, runs its forward pass and computes its logits, in the caller's inference mode."""
        if step.copies or step.arrivals or step.forks:
            self._move_blocks(step)
        self._buffers.load(step.shape, step.inputs, step.table_changes)
        if step.draft_ids is not None:
            draft_indices = upload(np.array(step.draft_indices, np.int64), self.device)
            self._buffers.inputs(step.shape).known_ids.index_copy_(0, draft_indices, step.draft_ids)
        logits_indices = self._logits_indices(step)
        if self._graphs and step.padded:
            hidden_states = self._graphs.decodes.replay(step.shape.tokens)
        else:
            wanted = None
            # Only speculation reads the states of the other tokens. Without it, the model does the picking.
            if not self._config.draft_tokens:
                wanted = logits_indices
                logits_indices = None
            hidden_states = self._forward(step, wanted)

        store_samples = partial(self._buffers.store_samples, step.shape)
        num_logits = step.samples + len(step.draft_indices)
        if not (num_logits and self._model.config.has_head):
            return StepResult(hidden_states, hidden_states, self._logits_buffer(0), store_samples)
        sample_hidden_states = hidden_states
        if logits_indices is not None:
            sample_hidden_states = hidden_states.index_select(0, logits_indices)
        logits = self._model.logits(sample_hidden_states, self._logits_buffer(num_logits))
        return StepResult(hidden_states, sample_hidden_states, logits, store_samples)

    @torch.inference_mode()
    def read_blocks(self, block_ids: Sequence[int]) -> Tensor:
        ids = upload(np.array(block_ids, np.int64), self.device)
        # Layer by layer, since a long prompt's KV would not fit beside the pool a second time.
        return torch.stack([layer.transpose(0, 1).index_select(0, ids).cpu() for layer in self.kv], dim=1)

    @torch.inference_mode()
    def page_in(self, blocks: int) -> None:
        for layer in self.kv:
            layer[:, :blocks] = 0

    def check(self) -> None:
        """Does nothing, since a lone worker has no peer to lose."""

    def forget_steps(self) -> None:
        """Does nothing, since no other process has begun them."""

    def _logits_indices(self, step: WorkerStep) -> Tensor | None:
        """Returns the indices in the batch of the tokens that need logits, or None if all do."""
        if step.samples == step.shape.tokens:
            return None
        indices = self._buffers.inputs(step.shape).logits_indices[: step.samples]
        if not step.draft_indices:
            return indices
        return torch.cat([indices, upload(np.array(step.draft_indices, np.int32), self.device)])

    def _move_blocks(self, step: WorkerStep) -> None:
        """Swaps blocks, writes those that came from other engines, and then copies those of forks."""
        layers = tuple(self.kv)
        with self.kv_copies:
            copy_blocks(step.copies, (), layers, "model")
            for block_ids, kv in step.arrivals:
                ids = upload(np.array(block_ids, np.int64), self.device)
                for layer, blocks in zip(layers, kv.unbind(1), strict=True):
                    layer.transpose(0, 1).index_copy_(0, ids, upload_tensor(blocks, self.device))
        copy_blocks((), step.forks, layers, "model")

    def _forward(self, step: WorkerStep, wanted: Tensor | None) -> Tensor:
        """Runs a step that the runner has not padded."""
        model: Model | GraphRunner = self._graphs or self._model
        if self._adapters and step.adapters:
            model = self._adapters.model_for(step.adapters)
        inputs = self._buffers.inputs(step.shape)
        batch = inputs.attention(self._buffers.block_tables, step.max_query_len, step.max_seq_len)
        if step.max_query_len > 1:
            staged = StepInputs.over(step.inputs, step.shape)
            batch.host = HostLengths(staged.query_start.tolist(), staged.seq_lens.tolist())
        return model.forward(self._buffers.token_ids(step.shape), inputs.positions, self.kv, batch, wanted)
