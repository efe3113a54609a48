"""What a device keeps for its forward passes to read: a step's inputs, the block tables and each row's last sample."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from testbed.real.runner.inputs import InputShape, StepInputs, cached_views
from testbed.real.runner.persistent_batch import TableChanges
from testbed.real.worker.transfers import Values, as_array, upload


class InputBuffers:
    """The buffers on any device. Their updates are queued there, behind any step that is still running."""

    def __init__(self, table_shape: tuple[int, int], input_size: int, device: torch.device) -> None:
        self._num_rows = table_shape[0]
        # Each row's last sample, and then the inputs, which begin with the ids that the host knows.
        self._buffer = torch.zeros(self._num_rows + input_size, dtype=torch.int32, device=device)
        self._views = cached_views(self._buffer[self._num_rows :], Tensor.detach)
        self.block_tables = torch.zeros(table_shape, dtype=torch.int32, device=device)
        self._flat_tables = self.block_tables.view(-1)

    def with_own_inputs(self, input_size: int) -> "InputBuffers":
        """Returns further buffers, which share only the block tables with these."""
        other = InputBuffers((self._num_rows, 0), input_size, self.block_tables.device)
        other.block_tables = self.block_tables
        other._flat_tables = self._flat_tables
        return other

    def inputs(self, shape: InputShape) -> StepInputs:
        return self._views(shape).inputs

    def load(self, shape: InputShape, inputs: Values, changes: TableChanges) -> None:
        """Copies a step's inputs from the host, and adds its new blocks to the tables."""
        self._views(shape).buffer.copy_(torch.as_tensor(inputs), non_blocking=True)
        if changes.flat_indices:
            device = self.block_tables.device
            flat_indices = upload(np.array(changes.flat_indices, np.int64), device)
            block_ids = upload(np.array(changes.block_ids, np.int32), device)
            self._flat_tables.index_copy_(0, flat_indices, block_ids)

    def token_ids(self, shape: InputShape) -> Tensor:
        """Gathers the step's token ids, from the rows' last samples and from those that the host gave."""
        return self._buffer.index_select(0, self.inputs(shape).sources)

    def store_samples(self, shape: InputShape, tokens: Values) -> None:
        """Stores the sampled tokens as their rows' next inputs."""
        rows = self.inputs(shape).sample_rows[: len(tokens)]
        self._buffer.index_copy_(0, rows.long(), torch.as_tensor(tokens).int())


class HostInputBuffers(InputBuffers):
    """The buffers on a CPU, updated through NumPy. A forward pass leaves the caches cold, and torch is then far slower.

    Each call to `token_ids` overwrites the last one's result.
    """

    def __init__(self, table_shape: tuple[int, int], input_size: int, device: torch.device) -> None:
        super().__init__(table_shape, input_size, device)
        self._array = self._buffer.numpy()
        self._array_views = cached_views(self._buffer[self._num_rows :], Tensor.numpy)
        self._table_entries = self._flat_tables.numpy().data
        token_ids = torch.zeros(input_size, dtype=torch.int32)
        self._token_array = token_ids.numpy()
        self._first_token_ids = lru_cache(64)(lambda count: token_ids[:count])

    def load(self, shape: InputShape, inputs: Values, changes: TableChanges) -> None:
        self._array[self._num_rows : self._num_rows + shape.size] = as_array(inputs)
        for flat_index, block_id in zip(changes.flat_indices, changes.block_ids, strict=True):
            self._table_entries[flat_index] = block_id

    def token_ids(self, shape: InputShape) -> Tensor:
        self._token_array[: shape.tokens] = self._array.take(self._array_views(shape).inputs.sources)
        return self._first_token_ids(shape.tokens)

    def store_samples(self, shape: InputShape, tokens: Values) -> None:
        rows = self._array_views(shape).inputs.sample_rows[: len(tokens)]
        self._array.put(rows, as_array(tokens))
