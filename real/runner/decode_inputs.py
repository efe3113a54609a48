"""The inputs of the scheduler's `DecodeBatch`, kept from step to step and changed only where they must."""

from collections.abc import Mapping

import numpy as np

from testbed.policy.core.output import DecodeBatchChanges
from testbed.policy.request import Request
from testbed.real.output_processor import RequestState
from testbed.real.runner.inputs import StepInputs


class DecodeInputs:
    """Keeps the row, position, length and slot of each decode, and moves all on by a token with one addition.

    The decodes lead the batch. The last takes the index of one that leaves, so their order is not the scheduler's.
    """

    def __init__(self, num_rows: int, block_size: int) -> None:
        self._num_rows = num_rows
        self._block_size = block_size
        # A column for each decode, as it was in its last step.
        self._columns = np.zeros((4, num_rows), np.int32)
        self._rows, self._positions, self._seq_lens, self._slots = self._columns
        # A step adds one to all but the row.
        self._increments = np.ones_like(self._columns)
        self._increments[0] = 0
        self._arange = np.arange(num_rows + 1, dtype=np.int32)
        self.clear()

    def clear(self) -> None:
        self._index_of: dict[Request, int] = {}
        # Steps in flight hold these two, so they are replaced and never changed.
        self.rows: np.ndarray = self._rows[:0]
        self.request_states: list[RequestState] = []
        self.max_seq_len = 0

    def update_members(
        self, changes: DecodeBatchChanges, row_of: Mapping[Request, int], state_by_row: Mapping[int, RequestState]
    ) -> None:
        """Drops the requests that left, and appends those that joined, each at the position that it computes next."""
        states = self.request_states.copy()
        columns = self._columns
        for request in changes.left:
            index = self._index_of.pop(request)
            last = states.pop()
            if last.request is not request:
                states[index] = last
                self._index_of[last.request] = index
                columns[:, index] = columns[:, len(states)]
        for request, position in changes.joined:
            row = row_of[request]
            index = len(states)
            # Its column is that of the token before, since `stage` moves every column on.
            block, offset = divmod(position - 1, self._block_size)
            slot = request.tables[0].block_ids[block] * self._block_size + offset
            columns[:, index] = (row, position - 1, position, slot)
            self._index_of[request] = index
            states.append(state_by_row[row])
        self.request_states = states
        self.rows = self._rows[: len(states)].copy()
        self.max_seq_len = int(self._seq_lens[: len(states)].max())

    def stage(self, changes: DecodeBatchChanges, inputs: StepInputs) -> None:
        """Moves each decode on by one token, and writes them all to the front of `inputs`."""
        self._columns += self._increments
        self.max_seq_len += 1
        # A memoryview sets single values faster than NumPy does.
        slots = self._slots.data
        for request, block_id in zip(changes.growing, changes.new_blocks, strict=True):
            slots[self._index_of[request]] = block_id * self._block_size

        count = len(self.request_states)
        inputs.table_rows[:count] = inputs.sources[:count] = inputs.sample_rows[:count] = self.rows
        inputs.positions[:count] = self._positions[:count]
        inputs.seq_lens[:count] = self._seq_lens[:count]
        inputs.slots[:count] = self._slots[:count]
        inputs.query_start[: count + 1] = self._arange[: count + 1]
        inputs.logits_indices[:count] = self._arange[:count]
        for request, position in changes.joined:
            index = self._index_of[request]
            token_ids = self.request_states[index].token_ids
            # One that was preempted may never have sampled in its present row, so the host gives any id that it knows.
            if position < len(token_ids):
                inputs.known_ids[index] = token_ids[position]
                inputs.sources[index] = self._num_rows + index
