"""A step's inputs, side by side in one buffer of int32, so that one copy takes them to the device."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from torch import Tensor

from testbed.kernels.interface import NO_SLOT, AttentionBatch
from testbed.real.worker.transfers import Values

Buffer = TypeVar("Buffer", bound=Values)


class InputShape(NamedTuple):
    """With any padding. It alone decides where each input lies, so a graph finds them where it was captured."""

    tokens: int
    seqs: int

    @property
    def size(self) -> int:
        return 4 * self.tokens + 5 * self.seqs + 1


class StepInputs(NamedTuple):
    """Views of the buffer: arrays on the host, and tensors on the device."""

    # For each token. The id of one that the host knows.
    known_ids: Any
    # Where its id is: among the rows' last samples, or after those, among `known_ids`.
    sources: Any
    positions: Any
    slots: Any
    # For each sequence, as in `AttentionBatch`.
    query_start: Any
    seq_lens: Any
    table_rows: Any
    # For each sequence that samples: its last token in the batch, and its row.
    logits_indices: Any
    sample_rows: Any

    @classmethod
    def over(cls, buffer: Values, shape: InputShape) -> Self:
        sizes = (*[shape.tokens] * 4, shape.seqs + 1, *[shape.seqs] * 4)
        return cls(*(buffer[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)))

    def pad(self, start: int) -> None:
        """Makes the sequences from `start` on, one token each, read nothing and write nothing."""
        for zeros in (self.sources, self.positions, self.seq_lens, self.table_rows):
            zeros[start:] = 0
        self.slots[start:] = NO_SLOT
        self.query_start[start:] = np.arange(start, len(self.query_start))

    def attention(self, block_tables: Tensor, max_query_len: int, max_seq_len: int) -> AttentionBatch:
        places = self.query_start, self.seq_lens, block_tables, self.table_rows, self.slots
        return AttentionBatch(*places, max_query_len, max_seq_len)


def views_of(buffer: Buffer, kind: Callable[[Buffer], Values]) -> Callable[[InputShape], tuple[Buffer, StepInputs]]:
    """Gives the part of a buffer that a shape takes, and the inputs in it. Most steps have the last one's shape."""
    return lru_cache(64)(lambda shape: (cast(Buffer, buffer[: shape.size]), StepInputs.over(kind(buffer), shape)))
