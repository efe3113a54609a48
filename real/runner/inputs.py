"""A step's inputs, side by side in one buffer of int32, so that one copy takes them to the device."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from testbed.kernels.interface import NO_SLOT, AttentionBatch
from testbed.real.worker.transfers import Values

Buffer = TypeVar("Buffer", bound=Values)


class InputShape(NamedTuple):
    """A step's numbers of tokens and sequences, with any padding.

    It alone decides where each input lies, so a graph finds them where they were when it was captured.
    """

    tokens: int
    seqs: int

    @property
    def size(self) -> int:
        """The length of the buffer that holds all fields of `StepInputs`."""
        return 4 * self.tokens + 5 * self.seqs + 1


class StepInputs(NamedTuple):
    """Views of the buffer: arrays on the host, and tensors on the device."""

    # Four with an entry for each token. This is its id, if the host knows it.
    known_ids: Any
    # Where the device finds its id: an index into the rows' last samples followed by `known_ids`.
    sources: Any
    positions: Any
    slots: Any
    # Three with an entry for each sequence, as in `AttentionBatch`.
    query_start: Any
    seq_lens: Any
    table_rows: Any
    # Two with an entry for each sequence that samples: the index of its last token in the batch, and its row.
    logits_indices: Any
    sample_rows: Any

    @classmethod
    def over(cls, buffer: Values, shape: InputShape) -> Self:
        """Cuts a buffer into the fields of a step of that shape."""
        tokens, seqs = shape
        sizes = (tokens, tokens, tokens, tokens, seqs + 1, seqs, seqs, seqs, seqs)
        bounds = accumulate(sizes, initial=0)
        return cls(*(buffer[start:end] for start, end in pairwise(bounds)))

    def pad(self, start: int) -> None:
        """Makes the sequences from `start` on, one token each, read nothing and write nothing."""
        for field in (self.sources, self.positions, self.seq_lens, self.table_rows):
            field[start:] = 0
        self.slots[start:] = NO_SLOT
        self.query_start[start:] = np.arange(start, len(self.query_start))

    def attention(self, block_tables: Tensor, max_query_len: int, max_seq_len: int) -> AttentionBatch:
        """Returns the step as the attention back ends take it."""
        return AttentionBatch(
            self.query_start, self.seq_lens, block_tables, self.table_rows, self.slots, max_query_len, max_seq_len
        )


class InputViews(NamedTuple):
    """The part of a buffer that one shape takes, whole and cut into fields."""

    buffer: Any
    inputs: StepInputs


def cached_views(buffer: Buffer, convert: Callable[[Buffer], Values]) -> Callable[[InputShape], InputViews]:
    """Returns a function from a shape to its views of `buffer`. It caches them: most steps have the last one's shape.

    The fields are cut from `convert(buffer)`, which must share its memory.
    """

    @lru_cache(64)
    def views(shape: InputShape) -> InputViews:
        return InputViews(buffer[: shape.size], StepInputs.over(convert(buffer), shape))

    return views
