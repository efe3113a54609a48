"""What every way of drafting has. A proposer may serve several engines, so each engine keeps its cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch
from testbed.policy.core.output import Chunk
from testbed.real.output_processor import RequestState
from testbed.real.runner.inputs import InputShape, StepInputs
from testbed.real.worker.transfers import download, upload


class Part(NamedTuple):
    """One request's share of a step."""

    chunk: Chunk
    generation: RequestState
    # Its first token's place in the step.
    at: int


class Proposer:
    """It sets `RequestState.drafts`, before a step if it needs the step's blocks for that, and otherwise after one."""

    method: str
    # Any nesting of tuples of tensors.
    weights: tuple[Any, ...] = ()
    # The bytes of weights that drafting one token reads.
    draft_bytes = 0

    def allocate(self, num_blocks: int, block_size: int) -> tuple[Tensor, ...]:
        """Its cache, paged as the model's is and by the same tables: tensors of `[layers, any, num_blocks, ...]`."""
        return ()

    def before(self, parts: Sequence[Part], cache: tuple[Tensor, ...]) -> None:
        """Gets the parts that have room for drafts, those with the most first."""

    def after(self, parts: Sequence[Part], cache: tuple[Tensor, ...], states: Tensor) -> None:
        """Gets all parts, whose generations have their new tokens, and the model's final state of each token."""


class Pages:
    """The blocks of some requests, for a proposer's own passes."""

    def __init__(self, parts: Sequence[Part], kv: Tensor) -> None:
        self.block_size, self._device = kv.shape[-2], kv.device
        tables = [part.chunk.request.tables[0].block_ids for part in parts]
        self._tables = np.zeros((len(tables), max(map(len, tables))), np.int32)
        for row, table in zip(self._tables, tables, strict=True):
            row[: len(table)] = table
        self._on_device = upload(self._tables, kv.device)

    def inputs(self, starts: np.ndarray, ends: np.ndarray, token_ids: Sequence[int] = ()) -> StepInputs:
        """For a stretch of each of the first requests. `logits_indices` is of all of them."""
        counts = ends - starts
        shape = InputShape(int(counts.sum()), len(counts))
        own = StepInputs.over(values := np.zeros(shape.size, np.int32), shape)
        own.known_ids[: len(token_ids)], own.seq_lens[:], own.table_rows[:] = token_ids, ends, np.arange(len(ends))
        own.query_start[1:] = counts.cumsum()
        own.logits_indices[:] = own.query_start[1:] - 1
        own.positions[:] = np.arange(shape.tokens) + np.repeat(starts - own.query_start[:-1], counts)
        blocks, offsets = np.divmod(own.positions, self.block_size)
        own.slots[:] = self._tables[np.repeat(own.table_rows, counts), blocks] * self.block_size + offsets
        return StepInputs.over(upload(values, self._device), shape)

    def batch(
        self, starts: np.ndarray, ends: np.ndarray, token_ids: Sequence[int] = ()
    ) -> tuple[StepInputs, AttentionBatch]:
        inputs = self.inputs(starts, ends, token_ids)
        return inputs, inputs.attention(self._on_device, int((ends - starts).max()), int(ends.max()))


def draft_in_turn(parts: Sequence[Part], next_ids: Callable[[int, int], Tensor]) -> None:
    """`next_ids` takes a draft's position and how many of the first parts need one. The host waits only once."""
    counts = [sum(part.chunk.drafts > at for part in parts) for at in range(parts[0].chunk.drafts)]
    columns = [next_ids(at, count) for at, count in enumerate(counts)]
    ids = download([torch.cat(columns)], columns[0].device)()[0].tolist()
    offsets = np.cumsum([0, *counts]).tolist()
    for row, part in enumerate(parts):
        part.generation.drafts = [ids[offset + row] for offset in offsets[: part.chunk.drafts]]
