"""The running requests, each in a row of arrays that last from step to step and change only where they must."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from testbed.config.engine import EngineConfig
from testbed.policy.plan import Plan
from testbed.policy.request import Request
from testbed.real.generation import Generation
from testbed.real.inputs import Inputs

Changes = tuple[np.ndarray, np.ndarray]


class Staged(NamedTuple):
    """What a step needs beside its `Inputs`."""

    max_query_len: int
    max_seq_len: int
    # New entries of the block tables: their flat indices, and their blocks.
    table_changes: Changes | None
    # Of the sequences that sample: the rows, their generations, and the lengths before the sample.
    rows: np.ndarray
    generations: list[Generation]
    lengths: np.ndarray
    # Of those that have drafts: the rows, and each draft's place in the batch.
    draft_rows: Sequence[int] = ()
    drafts_at: Sequence[int] = ()


def table_shape(config: EngineConfig) -> tuple[int, int]:
    """The rows of the block tables, and their width. Every running request has a block to itself."""
    return min(config.max_num_seqs, config.num_blocks), -(-config.max_model_len // config.block_size)


class PersistentBatch:
    """The decode cohort is staged by array operations. Only other chunks, and new blocks, take a turn of a loop."""

    def __init__(self, config: EngineConfig) -> None:
        self._block_size = config.block_size
        self.num_rows, self.width = table_shape(config)
        self.generations = np.empty(self.num_rows, dtype=object)
        self._tables = np.zeros((self.num_rows, self.width), np.int32)
        # Of each row: the tokens planned, and the entries of its table that are set.
        self._computed = np.zeros(self.num_rows, np.int32)
        self._blocks = np.zeros(self.num_rows, np.int32)
        self._counting = np.arange(self.num_rows + 1, dtype=np.int32)
        self.clear()

    def clear(self) -> None:
        self._row_of: dict[Request, int] = {}
        self._free = list(range(self.num_rows - 1, -1, -1))
        self.generations[:] = None
        # Rows whose requests have an output, and have not sampled there yet.
        self._resumed: set[int] = set()
        self._cohort: Sequence[Request] = ()
        self._cohort_rows = np.zeros(0, np.intp)
        self._cohort_generations: list[Generation] = []

    def vacate(self, request: Request) -> None:
        """Steps run in order, so its row may be given away while one of its steps is still in flight."""
        if (row := self._row_of.pop(request, None)) is not None:
            self._free.append(row)
            self.generations[row] = None

    def seat(self, plan: Plan, generations: Mapping[Request, Generation], running: Collection[Request]) -> list[int]:
        """Gives rows to the requests that the plan admits, and returns those. The preempted lose theirs when needed."""
        if len(plan.admitted) > len(self._free):
            for request in [own for own in self._row_of if own not in running]:
                self.vacate(request)
        for request in (chunk.request for chunk in plan.admitted):
            if request not in self._row_of:
                self._row_of[request] = self._free.pop()
            row = self._row_of[request]
            self.generations[row], self._blocks[row] = generations[request], 0
            if request.preemptions:
                self._resumed.add(row)
        return [self._row_of[chunk.request] for chunk in plan.admitted]

    def stage(self, plan: Plan, inputs: Inputs) -> Staged:
        """Fills the inputs, less any padding."""
        if plan.cohort is not self._cohort:
            self._cohort = plan.cohort
            self._cohort_rows = np.fromiter(map(self._row_of.__getitem__, plan.cohort), np.intp, len(plan.cohort))
            self._cohort_generations = self.generations[self._cohort_rows].tolist()
        return self._stage_any(plan, inputs) if plan.chunks or self._resumed else self._stage_cohort(inputs)

    def spell_out(self, inputs: Inputs, tokens: int) -> None:
        """Gives every id from the host, for devices that never see the samples. None of them may be pending."""
        at = np.flatnonzero(inputs.sources[:tokens] < self.num_rows)
        wanted = zip(self.generations[inputs.sources[at]].tolist(), inputs.positions[at].tolist(), strict=True)
        inputs.known_ids[at] = [generation.token_ids[position] for generation, position in wanted]
        inputs.sources[at] = self.num_rows + at

    def _stage_cohort(self, inputs: Inputs) -> Staged:
        """Most steps are of this kind: the last one's requests, each one token further on."""
        rows, seqs = self._cohort_rows, len(self._cohort)
        inputs.table_rows[:seqs] = inputs.sources[:seqs] = inputs.sample_rows[:seqs] = rows
        inputs.query_start[: seqs + 1], inputs.sample_at[:seqs] = self._counting[: seqs + 1], self._counting[:seqs]
        positions = inputs.positions[:seqs] = self._computed[rows]
        ends = inputs.seq_lens[:seqs] = self._computed[rows] = positions + 1
        blocks, offsets = np.divmod(positions, self._block_size)
        changes = self._extend_tables(self._cohort, rows, blocks + 1)
        inputs.slots[:seqs] = self._tables[rows, blocks] * self._block_size + offsets
        return Staged(1, int(ends.max()), changes, rows, self._cohort_generations, ends)

    def _stage_any(self, plan: Plan, inputs: Inputs) -> Staged:
        requests = [*plan.cohort, *(chunk.request for chunk in plan.chunks)]
        seqs, tokens, decodes = len(requests), plan.tokens, len(plan.cohort)
        rows = inputs.table_rows[:seqs]
        rows[:decodes], rows[decodes:] = self._cohort_rows, [self._row_of[chunk.request] for chunk in plan.chunks]
        starts, counts, samples = self._computed[rows], np.ones(seqs, np.int32), np.ones(seqs, bool)
        inputs.sources[:decodes], at = rows[:decodes], decodes
        if self._resumed:
            for index in np.flatnonzero(np.isin(rows[:decodes], list(self._resumed))).tolist():
                inputs.known_ids[index] = self.generations[rows[index]].token_ids[starts[index]]
                inputs.sources[index] = self.num_rows + index
        drafts, drafts_at = np.zeros(seqs, np.int32), list[int]()
        for index, chunk in enumerate(plan.chunks, decodes):
            starts[index], counts[index], samples[index] = chunk.start, chunk.tokens, chunk.samples
            end = at + chunk.tokens
            if known := self.generations[rows[index]].token_ids[chunk.start : chunk.start + chunk.tokens]:
                if chunk.drafts:
                    known += self.generations[rows[index]].drafts[: chunk.drafts]
                    drafts[index] = chunk.drafts
                    drafts_at += range(at + 1, end)
                inputs.known_ids[at:end] = known
                inputs.sources[at:end] = np.arange(self.num_rows + at, self.num_rows + end)
            else:
                inputs.sources[at] = rows[index]
            at = end
        ends = inputs.seq_lens[:seqs] = self._computed[rows] = starts + counts
        changes = self._extend_tables(requests, rows, (ends - 1) // self._block_size + 1)

        query_start = inputs.query_start[: seqs + 1]
        query_start[0] = 0
        np.cumsum(counts, out=query_start[1:])
        positions, owners = starts, rows
        if tokens > seqs:
            positions, owners = (
                np.arange(tokens) + np.repeat(starts - query_start[:-1], counts),
                np.repeat(rows, counts),
            )
        inputs.positions[:tokens] = positions
        blocks, offsets = np.divmod(positions, self._block_size)
        inputs.slots[:tokens] = self._tables[owners, blocks] * self._block_size + offsets
        sampling = rows[samples]
        if self._resumed:
            self._resumed.difference_update(sampling.tolist())
        inputs.sample_at[: len(sampling)] = (query_start[1:] - 1 - drafts)[samples]
        inputs.sample_rows[: len(sampling)] = sampling
        samplers = sampling, self.generations[sampling].tolist(), (ends - drafts)[samples]
        return Staged(int(counts.max()), int(ends.max()), changes, *samplers, rows[drafts > 0].tolist(), drafts_at)

    def _extend_tables(self, requests: Sequence[Request], rows: np.ndarray, needed: np.ndarray) -> Changes | None:
        had = self._blocks[rows]
        (growing,) = (needed > had).nonzero()
        if not len(growing):
            return None
        starts, ends = had[growing], needed[growing]
        places: list[int] = []
        blocks: list[int] = []
        for index, row, start, end in zip(
            growing.tolist(), rows[growing].tolist(), starts.tolist(), ends.tolist(), strict=True
        ):
            places += range(row * self.width + start, row * self.width + end)
            blocks += requests[index].tables[0].block_ids[start:end]
        changes = np.array(places, np.int64), np.array(blocks, np.int32)
        self._tables.put(*changes)
        self._blocks[rows] = needed
        return changes
