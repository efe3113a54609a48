"""Graphs of a whole forward pass, for steps in which all sequences have equally many tokens."""

from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from testbed.kernels.interface import NO_SLOT, AttentionBatch
from testbed.kernels.timing import Work
from testbed.real.models.decoder import KVCache, Model
from testbed.real.runner.inputs import InputShape, StepInputs
from testbed.real.runner.persistent_batch import TableChanges
from testbed.real.worker.graphs.kind import Graphs
from testbed.real.worker.input_buffers import InputBuffers
from testbed.real.worker.transfers import upload


class WholeGraphs(Graphs):
    """Runs decodes, or decodes with all their drafts. Padding is sequences that read nothing and write nothing."""

    query_len: int

    def __init__(
        self, model: Model, kv: KVCache, buffers: InputBuffers, query_len: int, largest: int, max_seq_len: int
    ) -> None:
        """The graphs read `buffers`, which must have room for `largest` tokens. No context may pass `max_seq_len`."""
        super().__init__(model, kv)
        self.query_len = query_len
        self.steps = "decode steps" if query_len == 1 else "steps with drafts"
        self._buffers = buffers
        self._max_seq_len = max_seq_len
        self._hidden = model.weights.norm.new_empty(largest, model.config.hidden_size)
        # For each size, the inputs of a step of nothing but padding.
        self._padding: dict[int, Tensor] = {}

    def takes(self, batch: AttentionBatch) -> bool:
        """Returns whether some graph can run a batch."""
        tokens = len(batch.slots)
        is_uniform = batch.max_query_len == self.query_len and tokens == len(batch.seq_lens) * self.query_len
        return is_uniform and self.size_for(tokens) is not None

    def works(self, size: int) -> list[Work]:
        shape = self._shape(size)
        buffer = np.zeros(shape.size, np.int32)
        padding = StepInputs.over(buffer, shape)
        padding.sources[:] = len(self._buffers.block_tables) + np.arange(size)
        padding.slots[:] = NO_SLOT
        padding.query_start[:] = np.arange(0, size + 1, self.query_len)
        self._padding[size] = upload(buffer, self.model.device)
        self._load_padding(size)
        return [partial(self._forward, shape)]

    def replay(self, size: int) -> Tensor:
        """Runs the padded step that is in the buffers. The next replay overwrites the final states that it returns."""
        (replay,) = self._replays[size]
        replay()
        return self._hidden[:size]

    def run(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        """Pads a step on the device and runs it. The next replay overwrites the final states that it returns."""
        tokens = len(token_ids)
        seqs = len(batch.seq_lens)
        size = self.size_for(tokens)
        assert size
        inputs = self._load_padding(size)
        inputs.known_ids[:tokens] = token_ids
        inputs.positions[:tokens] = positions
        inputs.slots[:tokens] = batch.slots
        inputs.seq_lens[:seqs] = batch.seq_lens
        inputs.table_rows[:seqs] = batch.table_rows
        self._load_tables(batch.block_tables)
        return self.replay(size)[:tokens]

    def run_eagerly(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        return self.model.forward(token_ids, positions, self.kv, batch)

    def run_same_kernels(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        self._load_tables(batch.block_tables)
        batch = replace(batch, block_tables=self._buffers.block_tables, max_seq_len=self._max_seq_len)
        return self.run_eagerly(token_ids, positions, batch)

    def _shape(self, size: int) -> InputShape:
        return InputShape(size, size // self.query_len)

    def _load_padding(self, size: int) -> StepInputs:
        shape = self._shape(size)
        self._buffers.load(shape, self._padding[size], TableChanges([], []))
        return self._buffers.inputs(shape)

    def _load_tables(self, given: Tensor) -> None:
        tables = self._buffers.block_tables
        if given is not tables:
            # Any further columns are past the longest context.
            given = given[:, : tables.shape[1]]
            tables[: len(given), : given.shape[1]] = given

    def _forward(self, shape: InputShape) -> None:
        """Runs the step in the buffers, with a bound on lengths that holds for any step."""
        buffers = self._buffers
        inputs = buffers.inputs(shape)
        batch = inputs.attention(buffers.block_tables, self.query_len, self._max_seq_len)
        self._hidden[: shape.tokens] = self.model.forward(buffers.token_ids(shape), inputs.positions, self.kv, batch)
