"""Turns plans into inputs. Each running request has a row, of the block tables and of the sampler's settings."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from testbed.config.engine import EngineConfig
from testbed.policy.core.output import Chunk, DecodeBatchChanges, SchedulerOutput
from testbed.policy.request import Request
from testbed.real.output_processor import RequestState
from testbed.real.runner.decode_inputs import Decodes
from testbed.real.runner.inputs import StepInputs


class TableChanges(NamedTuple):
    """The entries that a step adds to the block tables."""

    flat_indices: list[int]
    block_ids: list[int]


class StagedBatch(NamedTuple):
    """What a step needs beside its `StepInputs`."""

    max_query_len: int
    max_seq_len: int
    # New entries of the block tables: their flat indices, and their blocks.
    table_changes: TableChanges
    # Of the sequences that sample: the rows, their generations, and the lengths before the sample.
    rows: np.ndarray
    generations: list[RequestState]
    lengths: np.ndarray
    # Of those that have drafts: the rows, and each draft's place in the batch.
    draft_rows: Sequence[int] = ()
    draft_indices: Sequence[int] = ()


def table_shape(config: EngineConfig) -> tuple[int, int]:
    """The rows of the block tables, and their width. Every running request has a block to itself."""
    return min(config.max_num_seqs, config.num_blocks), -(-config.max_model_len // config.block_size)


class PersistentBatch:
    """Only chunks outside the decode cohort, and changes to that, take a turn of a loop."""

    def __init__(self, config: EngineConfig) -> None:
        self._block_size = config.block_size
        self.num_rows, self._width = table_shape(config)
        # Of each row: the flat index of the first entry of its table that is not set.
        self._table_ends = [0] * self.num_rows
        self._offsets = np.arange(config.block_size)
        self.clear()

    def clear(self) -> None:
        self._row_of: dict[Request, int] = {}
        self._free = list(range(self.num_rows - 1, -1, -1))
        # By row.
        self.generations: dict[int, RequestState] = {}
        self._decodes = Decodes(self.num_rows, self._block_size)

    def vacate(self, request: Request) -> None:
        """Steps run in order, so its row may be given away while one of its steps is still in flight."""
        if (row := self._row_of.pop(request, None)) is not None:
            self._free.append(row)
            del self.generations[row]

    def seat(
        self, plan: SchedulerOutput, generations: Mapping[Request, RequestState], running: Collection[Request]
    ) -> list[int]:
        """Gives rows to the requests that the plan admits, and returns those. The preempted lose theirs when needed."""
        if len(plan.admitted) > len(self._free):
            for request in [own for own in self._row_of if own not in running]:
                self.vacate(request)
        for request in (chunk.request for chunk in plan.admitted):
            if request not in self._row_of:
                self._row_of[request] = self._free.pop()
            row = self._row_of[request]
            self.generations[row], self._table_ends[row] = generations[request], row * self._width
        return [self._row_of[chunk.request] for chunk in plan.admitted]

    def stage(self, plan: SchedulerOutput, inputs: StepInputs) -> StagedBatch:
        """Fills the inputs, less any padding. It must be given every plan, in order."""
        if not plan.decode_batch_changes or plan.decode_batch_changes.is_new:
            self._decodes.clear()
        if plan.decode_batch_changes:
            staged = self._stage_decode_batch(plan.decode_batch_changes, inputs)
        else:
            staged = StagedBatch(0, 0, TableChanges([], []), inputs.sample_rows[:0], [], inputs.seq_lens[:0])
        return self._stage_chunks(plan.chunks, staged, inputs) if plan.chunks else staged

    def spell_out(self, inputs: StepInputs, tokens: int) -> None:
        """Gives every id from the host, for devices that never see the samples. None of them may be pending."""
        at = np.flatnonzero(inputs.sources[:tokens] < self.num_rows)
        wanted = zip(inputs.sources[at].tolist(), inputs.positions[at].tolist(), strict=True)
        inputs.known_ids[at] = [self.generations[row].token_ids[position] for row, position in wanted]
        inputs.sources[at] = self.num_rows + at

    def _stage_decode_batch(self, changes: DecodeBatchChanges, inputs: StepInputs) -> StagedBatch:
        decodes, row_of, table_ends, places = self._decodes, self._row_of, self._table_ends, []
        if changes.left or changes.joined:
            joined = [(row := row_of[own], self.generations[row], position) for own, position in changes.joined]
            decodes.regroup(changes.left, joined)
        decodes.stage(changes, inputs)
        for request in changes.growing:
            places.append(table_ends[row := row_of[request]])
            table_ends[row] += 1
        samplers = decodes.rows, decodes.generations, inputs.seq_lens[: len(decodes.generations)]
        return StagedBatch(1, decodes.longest, TableChanges(places, changes.new_blocks.copy()), *samplers)

    def _stage_chunks(self, chunks: list[Chunk], decode_batch: StagedBatch, inputs: StepInputs) -> StagedBatch:
        """Puts them after the cohort."""
        first, rows = len(decode_batch.generations), [self._row_of[chunk.request] for chunk in chunks]
        ends = [chunk.start + chunk.tokens for chunk in chunks]
        bounds = list(accumulate((chunk.tokens for chunk in chunks), initial=first))
        seqs = first + len(chunks)
        inputs.table_rows[first:seqs], inputs.seq_lens[first:seqs] = rows, ends
        inputs.query_start[first : seqs + 1] = bounds
        self._stage_tokens(chunks, rows, bounds, inputs)

        (places, blocks), generations = decode_batch.table_changes, decode_batch.generations.copy()
        logits_indices, sample_rows, lengths, draft_rows, draft_indices = [], [], [], [], list[int]()
        for chunk, row, end, after in zip(chunks, rows, ends, bounds[1:], strict=True):
            had, needed = self._table_ends[row] - row * self._width, -(-end // self._block_size)
            if needed > had:
                places += range(row * self._width + had, row * self._width + needed)
                blocks += chunk.request.tables[0].block_ids[had:needed]
                self._table_ends[row] += needed - had
            if chunk.samples:
                generations.append(self.generations[row])
                logits_indices.append(after - 1 - chunk.drafts)
                sample_rows.append(row)
                lengths.append(end - chunk.drafts)
            if chunk.drafts:
                draft_rows.append(row)
                draft_indices += range(after - chunk.drafts, after)
        samples, all_lengths = len(generations), inputs.seq_lens[: len(generations)].copy()
        inputs.logits_indices[first:samples], inputs.sample_rows[first:samples] = logits_indices, sample_rows
        all_lengths[first:] = lengths
        most_tokens, longest = max(chunk.tokens for chunk in chunks), max(decode_batch.max_seq_len, *ends)
        samplers = inputs.sample_rows[:samples].copy(), generations, all_lengths
        return StagedBatch(most_tokens, longest, TableChanges(places, blocks), *samplers, draft_rows, draft_indices)

    def _stage_tokens(self, chunks: list[Chunk], rows: list[int], bounds: list[int], inputs: StepInputs) -> None:
        """Each token's id, position and slot. A chunk's tokens lie between two `bounds`."""
        size, ids, written = self._block_size, list[int](), list[int]()
        # Of each chunk: what to add to a token's place for its source, its position, and its slot among `written`'s.
        shifts, counts = [], []
        for chunk, row, at in zip(chunks, rows, bounds, strict=False):
            generation, start, end = self.generations[row], chunk.start, chunk.start + chunk.tokens
            if known := generation.token_ids[start:end]:
                ids += known
                ids += generation.drafts[: chunk.drafts]
                to_source = self.num_rows
            else:
                # Its one token is still pending, and will be its row's last sample.
                ids.append(0)
                to_source = row - at
            shifts.append((to_source, start - at, len(written) * size + start % size - at))
            counts.append(chunk.tokens)
            written += chunk.request.tables[0].block_ids[start // size : (end - 1) // size + 1]
        own = slice(bounds[0], bounds[-1])
        sources, positions, slots = np.array(shifts).T.repeat(counts, axis=1) + np.arange(own.start, own.stop)
        inputs.known_ids[own], inputs.sources[own], inputs.positions[own] = ids, sources, positions
        inputs.slots[own] = (np.array(written)[:, None] * size + self._offsets).take(slots)
