"""The inputs of the scheduler's decode cohort, kept from step to step and changed only where they must."""

import numpy as np

from testbed.policy.core.output import DecodeBatchChanges
from testbed.policy.request import Request
from testbed.real.output_processor import RequestState
from testbed.real.runner.inputs import StepInputs


class Decodes:
    """They lead the batch. The last takes the place of one that leaves, so their order is not the cohort's."""

    def __init__(self, num_rows: int, block_size: int) -> None:
        self._num_rows, self._block_size = num_rows, block_size
        # A column for each place, as in its last step. A step adds one to all but the row.
        self._state = np.zeros((4, num_rows), np.int32)
        self._rows, self._positions, self._lengths, self._slots = self._state
        self._stride = np.ones_like(self._state)
        self._stride[0] = 0
        self._counting = np.arange(num_rows + 1, dtype=np.int32)
        self.clear()

    def clear(self) -> None:
        self._place_of: dict[Request, int] = {}
        # Steps in flight hold these two, so they are replaced and never changed.
        self.rows: np.ndarray = self._rows[:0]
        self.generations: list[RequestState] = []
        self.longest = 0

    def regroup(self, left: list[Request], joined: list[tuple[int, RequestState, int]]) -> None:
        """Each that joins comes with its row, and the position that it computes next."""
        generations, state = self.generations.copy(), self._state
        for request in left:
            place, last = self._place_of.pop(request), generations.pop()
            if last.request is not request:
                generations[place], self._place_of[last.request] = last, place
                state[:, place] = state[:, len(generations)]
        for row, generation, position in joined:
            block, offset = divmod(position - 1, self._block_size)
            slot = generation.request.tables[0].block_ids[block] * self._block_size + offset
            place = self._place_of[generation.request] = len(generations)
            state[:, place] = row, position - 1, position, slot
            generations.append(generation)
        self.generations, self.rows = generations, self._rows[: len(generations)].copy()
        self.longest = int(self._lengths[: len(generations)].max())

    def stage(self, changes: DecodeBatchChanges, inputs: StepInputs) -> None:
        """Moves each on by one token."""
        self._state += self._stride
        self.longest += 1
        # A memoryview sets single values faster than NumPy does.
        count, slots = len(self.generations), self._slots.data
        for request, block in zip(changes.growing, changes.new_blocks, strict=True):
            slots[self._place_of[request]] = block * self._block_size
        inputs.table_rows[:count] = inputs.sources[:count] = inputs.sample_rows[:count] = self.rows
        inputs.positions[:count], inputs.seq_lens[:count] = self._positions[:count], self._lengths[:count]
        inputs.slots[:count] = self._slots[:count]
        inputs.query_start[: count + 1], inputs.logits_indices[:count] = (
            self._counting[: count + 1],
            self._counting[:count],
        )
        for request, position in changes.joined:
            place = self._place_of[request]
            # One that was preempted may never have sampled in its present row.
            if position < len(known := self.generations[place].token_ids):
                inputs.known_ids[place], inputs.sources[place] = known[position], self._num_rows + place
