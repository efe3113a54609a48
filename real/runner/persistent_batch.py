"""Turns a `SchedulerOutput` into inputs. Each running request has a row, in the block tables and in the sampler."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy as np

from testbed.config.engine import EngineConfig
from testbed.policy.core.output import Chunk, DecodeBatchChanges, SchedulerOutput
from testbed.policy.request import Request
from testbed.real.output_processor import RequestState
from testbed.real.runner.decode_inputs import DecodeInputs
from testbed.real.runner.inputs import StepInputs


class TableChanges(NamedTuple):
    """The entries that a step adds to the block tables."""

    flat_indices: list[int]
    block_ids: list[int]


class StagedBatch(NamedTuple):
    """What a step needs beside its `StepInputs`."""

    max_query_len: int
    max_seq_len: int
    table_changes: TableChanges
    # Of the sequences that sample: the rows, the requests, and the lengths before the sample.
    rows: np.ndarray
    request_states: list[RequestState]
    lengths: np.ndarray
    # The rows of the sequences that have drafts, and each draft's index in the batch.
    draft_rows: Sequence[int] = ()
    draft_indices: Sequence[int] = ()


def table_shape(config: EngineConfig) -> tuple[int, int]:
    """Returns the number of rows of the block tables, and their width."""
    # Every running request has a block to itself, so no more can run than there are blocks.
    num_rows = min(config.max_num_seqs, config.num_blocks)
    return num_rows, ceil(config.max_model_len / config.block_size)


class PersistentBatch:
    """Keeps the running requests' rows from step to step, and stages each step's inputs on the host.

    Python loops only over the chunks outside the decode batch, and over the changes to that batch.
    """

    def __init__(self, config: EngineConfig) -> None:
        self._block_size = config.block_size
        self.num_rows, self._table_width = table_shape(config)
        # Of each row: the flat index of the first entry of its table that is not set.
        self._table_ends = [0] * self.num_rows
        self._block_offsets = np.arange(config.block_size)
        self.clear()

    def clear(self) -> None:
        self._row_of: dict[Request, int] = {}
        self._free_rows = list(reversed(range(self.num_rows)))
        self.state_by_row: dict[int, RequestState] = {}
        self._decodes = DecodeInputs(self.num_rows, self._block_size)

    def remove_request(self, request: Request) -> None:
        """Frees the request's row, if it has one. Steps run in order, so one of its steps may still be in flight."""
        row = self._row_of.pop(request, None)
        if row is not None:
            self._free_rows.append(row)
            del self.state_by_row[row]

    def add_requests(
        self, admitted: Sequence[Chunk], states: Mapping[Request, RequestState], running: Collection[Request]
    ) -> list[int]:
        """Gives rows to the requests that a step admits, and returns them. Preempted ones lose theirs when needed."""
        if len(admitted) > len(self._free_rows):
            preempted = [request for request in self._row_of if request not in running]
            for request in preempted:
                self.remove_request(request)
        rows = []
        for chunk in admitted:
            request = chunk.request
            if request not in self._row_of:
                self._row_of[request] = self._free_rows.pop()
            row = self._row_of[request]
            self.state_by_row[row] = states[request]
            self._table_ends[row] = row * self._table_width
            rows.append(row)
        return rows

    def stage(self, plan: SchedulerOutput, inputs: StepInputs) -> StagedBatch:
        """Fills the inputs, less any padding. It must be given every step, in order."""
        changes = plan.decode_batch_changes
        if not changes or changes.is_new:
            self._decodes.clear()
        if changes:
            staged = self._stage_decode_batch(changes, inputs)
        else:
            staged = StagedBatch(0, 0, TableChanges([], []), inputs.sample_rows[:0], [], inputs.seq_lens[:0])
        if not plan.chunks:
            return staged
        return self._stage_chunks(plan.chunks, staged, inputs)

    def take_ids_from_host(self, inputs: StepInputs, tokens: int) -> None:
        """Writes every token's id into the inputs, for devices that never see the samples. None may be pending."""
        indices = np.flatnonzero(inputs.sources[:tokens] < self.num_rows)
        rows = inputs.sources[indices].tolist()
        positions = inputs.positions[indices].tolist()
        inputs.known_ids[indices] = [
            self.state_by_row[row].token_ids[position] for row, position in zip(rows, positions, strict=True)
        ]
        inputs.sources[indices] = self.num_rows + indices

    def _stage_decode_batch(self, changes: DecodeBatchChanges, inputs: StepInputs) -> StagedBatch:
        decodes = self._decodes
        row_of = self._row_of
        if changes.left or changes.joined:
            decodes.update_members(changes, row_of, self.state_by_row)
        decodes.stage(changes, inputs)

        table_ends = self._table_ends
        flat_indices = []
        for request in changes.growing:
            row = row_of[request]
            flat_indices.append(table_ends[row])
            table_ends[row] += 1
        table_changes = TableChanges(flat_indices, changes.new_blocks.copy())
        lengths = inputs.seq_lens[: len(decodes.request_states)]
        return StagedBatch(1, decodes.max_seq_len, table_changes, decodes.rows, decodes.request_states, lengths)

    def _stage_chunks(self, chunks: list[Chunk], decodes: StagedBatch, inputs: StepInputs) -> StagedBatch:
        """Stages the chunks after the decode batch, and returns both together."""
        num_decodes = len(decodes.request_states)
        num_seqs = num_decodes + len(chunks)
        rows = [self._row_of[chunk.request] for chunk in chunks]
        seq_lens = [chunk.start + chunk.tokens for chunk in chunks]
        query_start = list(accumulate((chunk.tokens for chunk in chunks), initial=num_decodes))
        inputs.table_rows[num_decodes:num_seqs] = rows
        inputs.seq_lens[num_decodes:num_seqs] = seq_lens
        inputs.query_start[num_decodes : num_seqs + 1] = query_start
        self._stage_tokens(chunks, rows, query_start, inputs)
        self._extend_tables(chunks, rows, decodes.table_changes)

        states = decodes.request_states.copy()
        logits_indices = []
        sample_rows = []
        chunk_lengths = []
        draft_rows = []
        draft_indices: list[int] = []
        for chunk, row, seq_len, query_end in zip(chunks, rows, seq_lens, query_start[1:], strict=True):
            if chunk.samples:
                states.append(self.state_by_row[row])
                logits_indices.append(query_end - 1 - chunk.drafts)
                sample_rows.append(row)
                chunk_lengths.append(seq_len - chunk.drafts)
            if chunk.drafts:
                draft_rows.append(row)
                draft_indices += range(query_end - chunk.drafts, query_end)

        num_samples = len(states)
        inputs.logits_indices[num_decodes:num_samples] = logits_indices
        inputs.sample_rows[num_decodes:num_samples] = sample_rows
        lengths = inputs.seq_lens[:num_samples].copy()
        lengths[num_decodes:] = chunk_lengths
        return StagedBatch(
            max_query_len=max(chunk.tokens for chunk in chunks),
            max_seq_len=max(decodes.max_seq_len, *seq_lens),
            table_changes=decodes.table_changes,
            rows=inputs.sample_rows[:num_samples].copy(),
            request_states=states,
            lengths=lengths,
            draft_rows=draft_rows,
            draft_indices=draft_indices,
        )

    def _extend_tables(self, chunks: list[Chunk], rows: list[int], changes: TableChanges) -> None:
        """Adds to `changes` the blocks that the chunks reach and the device's tables lack."""
        flat_indices, block_ids = changes
        for chunk, row in zip(chunks, rows, strict=True):
            table_start = row * self._table_width
            num_set = self._table_ends[row] - table_start
            num_needed = -(-(chunk.start + chunk.tokens) // self._block_size)
            if num_needed > num_set:
                flat_indices += range(table_start + num_set, table_start + num_needed)
                block_ids += chunk.request.tables[0].block_ids[num_set:num_needed]
                self._table_ends[row] = table_start + num_needed

    def _stage_tokens(self, chunks: list[Chunk], rows: list[int], query_start: list[int], inputs: StepInputs) -> None:
        """Writes the id, source, position and slot of each of the chunks' tokens.

        Within a chunk the last three count up by one, so each is the token's index in the batch plus an offset of its
        chunk. That holds for slots if they are first counted within the blocks that the step writes, laid end to end.
        """
        block_size = self._block_size
        token_ids: list[int] = []
        written_blocks: list[int] = []
        offsets = []
        counts = []
        for chunk, row, first_index in zip(chunks, rows, query_start, strict=False):
            state = self.state_by_row[row]
            start = chunk.start
            end = start + chunk.tokens
            known_ids = state.token_ids[start:end]
            if known_ids:
                token_ids += known_ids
                token_ids += state.drafts[: chunk.drafts]
                source_offset = self.num_rows
            else:
                # Its one token is still pending, and will be its row's last sample.
                token_ids.append(0)
                source_offset = row - first_index
            first_slot = len(written_blocks) * block_size + start % block_size
            offsets.append((source_offset, start - first_index, first_slot - first_index))
            counts.append(chunk.tokens)
            written_blocks += chunk.request.tables[0].block_ids[start // block_size : (end - 1) // block_size + 1]

        span = slice(query_start[0], query_start[-1])
        offsets_by_token = np.array(offsets).T.repeat(counts, axis=1)
        sources, positions, slot_indices = offsets_by_token + np.arange(span.start, span.stop)
        written_slots = np.array(written_blocks)[:, None] * block_size + self._block_offsets
        inputs.known_ids[span] = token_ids
        inputs.sources[span] = sources
        inputs.positions[span] = positions
        inputs.slots[span] = written_slots.take(slot_indices)
