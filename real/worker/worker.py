"""One device's part in a step: its KV pool, its copy of the block tables, and the forward pass."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.real.lora.slots import AdapterSlots
from testbed.real.models.decoder import Model
from testbed.real.runner.inputs import InputShape, StepInputs
from testbed.real.runner.persistent_batch import TableChanges, table_shape
from testbed.real.worker.block_copies import copy_blocks
from testbed.real.worker.executor import Executor, StepResult, WorkerStep
from testbed.real.worker.graph_runner import GraphRunner
from testbed.real.worker.input_buffers import HostInputBuffers, InputBuffers
from testbed.real.worker.transfers import upload


class Worker(Executor):
    """By itself, it is the executor of an engine on one device."""

    @torch.inference_mode()
    def __init__(
        self, model: Model, config: EngineConfig, graph_sizes: Sequence[int] = (), adapters: AdapterSlots | None = None
    ) -> None:
        self._model, self._config, self._device, self._adapters = model, config, model.device, adapters
        self.kv = model.allocate_kv(config.num_blocks, config.block_size)
        rows, width = table_shape(config)
        tokens = min(config.max_num_batched_tokens, rows * config.max_model_len)
        self.input_size = InputShape(max([tokens, *graph_sizes]), max([rows, *graph_sizes])).size
        # Padded steps on a CPU rehearse a GPU's, and so take its feed.
        feed = HostInputBuffers if model.device.type == "cpu" and not graph_sizes else InputBuffers
        self._feed = feed((rows, width), self.input_size, model.device)
        logits = model.allocate_logits(min(tokens, rows * (1 + config.draft_tokens)) * model.config.has_head)
        self._logits = lru_cache(64)(lambda count: logits[:count])
        self._graphs = GraphRunner(graph_sizes, self._blank, self._forward_padded) if graph_sizes else None

    def padded_size(self, decodes: int) -> int | None:
        return self._graphs.size_for(decodes) if self._graphs else None

    def submit(self, step: WorkerStep) -> Callable[[], StepResult]:
        return partial(self.compute, step)

    def compute(self, step: WorkerStep) -> StepResult:
        """The caller must be in torch's inference mode."""
        if step.copies or step.arrivals or step.forks:
            self._move_blocks(step)
        self._feed.load(step.shape, step.inputs, step.table_changes)
        picks = self._places_with_logits(step)
        if self._graphs and step.padded:
            states = self._graphs.replay(step.shape.tokens)
        else:
            model = self._adapters.model_for(step.adapters) if self._adapters and step.adapters else self._model
            # Only speculation reads the states of the other tokens.
            wanted, picks = (None, picks) if self._config.draft_tokens else (picks, None)
            states = self._forward(model, step.shape, step.max_query_len, step.max_seq_len, wanted)
        count = (step.samples + len(step.draft_indices)) * self._model.config.has_head
        hidden, logits = states, self._logits(count)
        if count:
            hidden = states if picks is None else states.index_select(0, picks)
            logits = self._model.logits(hidden, logits)
        return StepResult(states, hidden, logits, partial(self._feed.keep, step.shape))

    @torch.inference_mode()
    def read_blocks(self, block_ids: Sequence[int]) -> Tensor:
        """Layer by layer, since a long prompt's KV would not fit beside the pool a second time."""
        ids = upload(np.array(block_ids, np.int64), self._device)
        return torch.stack([layer.transpose(0, 1).index_select(0, ids).cpu() for layer in self.kv], dim=1)

    @torch.inference_mode()
    def page_in(self, blocks: int) -> None:
        self.kv[:, :, :blocks] = 0

    def check(self) -> None:
        """It has no peer to lose."""

    def forget_steps(self) -> None:
        """Nothing else has begun them."""

    def _places_with_logits(self, step: WorkerStep) -> Tensor | None:
        """None if those are all."""
        if step.samples == step.shape.tokens:
            return None
        places = self._feed.inputs(step.shape).logits_indices[: step.samples]
        return (
            torch.cat([places, upload(np.array(step.draft_indices, np.int32), self._device)])
            if step.draft_indices
            else places
        )

    def _move_blocks(self, step: WorkerStep) -> None:
        layers = self.kv.unbind()
        copy_blocks(step.copies, (), layers, "model")
        for block_ids, kv in step.arrivals:
            ids = upload(np.array(block_ids, np.int64), self._device)
            for layer, blocks in zip(layers, kv.unbind(1), strict=True):
                layer.transpose(0, 1).index_copy_(0, ids, blocks.to(self._device))
        copy_blocks((), step.forks, layers, "model")

    def _forward(
        self, model: Model, shape: InputShape, max_query_len: int, max_seq_len: int, wanted: Tensor | None = None
    ) -> Tensor:
        inputs = self._feed.inputs(shape)
        batch = inputs.attention(self._feed.tables, max_query_len, max_seq_len)
        return model.forward(self._feed.token_ids(shape), inputs.positions, self.kv, batch, wanted)

    def _forward_padded(self, size: int) -> Tensor:
        return self._forward(self._model, InputShape(size, size), 1, self._config.max_model_len)

    def _blank(self, size: int) -> None:
        values = np.zeros(InputShape(size, size).size, np.int32)
        StepInputs.over(values, InputShape(size, size)).pad(0)
        self._feed.load(InputShape(size, size), upload(values, self._device), TableChanges([], []))
