"""What a device keeps for its forward passes to read: a step's inputs, the block tables and each row's last sample."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from testbed.real.runner.inputs import InputShape, StepInputs, views_of
from testbed.real.runner.persistent_batch import TableChanges
from testbed.real.worker.transfers import Values, as_array, upload


class InputBuffers:
    """Its work is queued on the device, behind any step that still runs there."""

    def __init__(self, table_shape: tuple[int, int], input_size: int, device: torch.device) -> None:
        self._rows = table_shape[0]
        # Each row's last sample, and then the inputs, which begin with the ids that the host knows.
        self._ids = torch.zeros(self._rows + input_size, dtype=torch.int32, device=device)
        self._views = views_of(self._ids[self._rows :], Tensor.detach)
        self.tables = torch.zeros(table_shape, dtype=torch.int32, device=device)
        self._flat_tables = self.tables.view(-1)

    def inputs(self, shape: InputShape) -> StepInputs:
        return self._views(shape)[1]

    def load(self, shape: InputShape, inputs: Values, changes: TableChanges) -> None:
        self._views(shape)[0].copy_(torch.as_tensor(inputs), non_blocking=True)
        if changes[0]:
            arrays = np.array(changes[0], np.int64), np.array(changes[1], np.int32)
            places, blocks = (upload(own, self.tables.device) for own in arrays)
            self._flat_tables.index_copy_(0, places, blocks)

    def token_ids(self, shape: InputShape) -> Tensor:
        return self._ids.index_select(0, self.inputs(shape).sources)

    def keep(self, shape: InputShape, tokens: Values) -> None:
        """Takes the sampled tokens, as their rows' next inputs."""
        rows = self.inputs(shape).sample_rows[: len(tokens)]
        self._ids.index_copy_(0, rows.long(), torch.as_tensor(tokens).int())


class HostInputBuffers(InputBuffers):
    """The same on a CPU, through NumPy. A forward pass leaves the caches cold, and torch is then far slower."""

    def __init__(self, table_shape: tuple[int, int], input_size: int, device: torch.device) -> None:
        super().__init__(table_shape, input_size, device)
        self._id_array, self._entries = self._ids.numpy(), self._flat_tables.numpy().data
        self._arrays = views_of(self._ids[self._rows :], Tensor.numpy)
        tokens = torch.zeros(input_size, dtype=torch.int32)
        self._token_array, self._tokens = tokens.numpy(), lru_cache(64)(lambda count: tokens[:count])

    def load(self, shape: InputShape, inputs: Values, changes: TableChanges) -> None:
        self._id_array[self._rows : self._rows + shape.size] = as_array(inputs)
        for place, block in zip(*changes, strict=True):
            self._entries[place] = block

    def token_ids(self, shape: InputShape) -> Tensor:
        """The next call overwrites them."""
        self._token_array[: shape.tokens] = self._id_array.take(self._arrays(shape)[1].sources)
        return self._tokens(shape.tokens)

    def keep(self, shape: InputShape, tokens: Values) -> None:
        self._id_array.put(self._arrays(shape)[1].sample_rows[: len(tokens)], as_array(tokens))
