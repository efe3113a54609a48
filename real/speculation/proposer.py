"""The interface of every way of drafting. A proposer may serve several engines, so each engine keeps its cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.kernels.interface import AttentionBatch
from testbed.policy.core.output import Chunk
from testbed.real.models.decoder import Model
from testbed.real.output_processor import RequestState
from testbed.real.runner.inputs import InputShape, StepInputs
from testbed.real.worker.transfers import upload


class ScheduledRequest(NamedTuple):
    """One request's share of a step."""

    chunk: Chunk
    state: RequestState
    # Of its first token, among the step's.
    offset: int


class Proposer:
    """Makes drafts without waiting for the device. One that drafts on the host sets `RequestState.drafts`."""

    method: str
    # Any nesting of tuples of tensors.
    weights: tuple[Any, ...] = ()
    # The bytes of weights that drafting one token reads.
    draft_bytes = 0
    # The model that `capture_graphs` captures.
    captured_model: Model | None = None

    def allocate(self, num_blocks: int, block_size: int) -> tuple[Tensor, ...]:
        """Returns a new cache: tensors of `[layers, any, num_blocks, ...]`, paged by the model's block tables."""
        return ()

    def capture_graphs(self, cache: tuple[Tensor, ...], config: EngineConfig) -> None:
        """Captures any CUDA graphs for its own passes over the cache."""

    def drop_graphs(self) -> None:
        """Frees its graphs, which hold the cache and the addresses of the weights."""

    def before_step(self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...]) -> list[Tensor]:
        """Gets the requests that have room for drafts, those with the most first.

        Returns any drafts that are on the device: for each position, int32 ids for the requests that have room there.
        """
        return []

    def after_step(
        self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...], hidden_states: Tensor
    ) -> None:
        """Gets all the step's requests, which have their new tokens, and the model's final state of each token."""


class DraftInputBuilder:
    """Builds the inputs of a proposer's forward passes, from the block tables of some requests."""

    def __init__(self, requests: Sequence[ScheduledRequest], kv: Tensor) -> None:
        self.block_size = kv.shape[-2]
        self._device = kv.device
        tables = [scheduled.chunk.request.tables[0].block_ids for scheduled in requests]
        self._tables = np.zeros((len(tables), max(map(len, tables))), np.int32)
        for row, table in zip(self._tables, tables, strict=True):
            row[: len(table)] = table
        self._device_tables = upload(self._tables, kv.device)

    def inputs(self, starts: np.ndarray, ends: np.ndarray, token_ids: Sequence[int] = ()) -> StepInputs:
        """Returns inputs for a span of each of the first `len(starts)` requests. Each gets an index of logits."""
        query_lens = ends - starts
        shape = InputShape(int(query_lens.sum()), len(query_lens))
        buffer = np.zeros(shape.size, np.int32)
        host = StepInputs.over(buffer, shape)
        host.known_ids[: len(token_ids)] = token_ids
        host.seq_lens[:] = ends
        host.table_rows[:] = np.arange(len(ends))
        host.query_start[1:] = query_lens.cumsum()
        host.logits_indices[:] = host.query_start[1:] - 1
        host.positions[:] = np.arange(shape.tokens) + np.repeat(starts - host.query_start[:-1], query_lens)
        blocks, offsets = np.divmod(host.positions, self.block_size)
        host.slots[:] = self._tables[np.repeat(host.table_rows, query_lens), blocks] * self.block_size + offsets
        return StepInputs.over(upload(buffer, self._device), shape)

    def batch(
        self, starts: np.ndarray, ends: np.ndarray, token_ids: Sequence[int] = ()
    ) -> tuple[StepInputs, AttentionBatch]:
        """Returns those inputs, and what attention needs for them."""
        inputs = self.inputs(starts, ends, token_ids)
        return inputs, inputs.attention(self._device_tables, int((ends - starts).max()), int(ends.max()))


def draft_sequentially(requests: Sequence[ScheduledRequest], draft_next: Callable[[int, int], Tensor]) -> list[Tensor]:
    """Drafts one position after another, and returns what `Proposer.before_step` does.

    `draft_next` takes a position among the drafts, and how many of the first requests need one there.
    """
    positions = range(requests[0].chunk.drafts)
    counts = [sum(scheduled.chunk.drafts > position for scheduled in requests) for position in positions]
    return [draft_next(position, count) for position, count in enumerate(counts)]
