"""Shares a step's sequences among the kernels that were chosen for decodes and for prompts."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch

from testbed.kernels.attention.library import Attend, AttentionLibrary, Chunk, chunks_of, concatenated, sub_batch
from testbed.kernels.interface import AttentionBatch

Prepare = Callable[[AttentionBatch], Attend]

# Each part of a step is another launch in every layer. In a step that falls into more, a library gets only one.
_MAX_PARTS = 4
# Of the scores that a fallback would take. If the faster library takes fewer, the step goes to the fallback.
_MIN_SHARE_TAKEN = 0.8


class PrefillRoute(NamedTuple):
    """The library for steps whose costliest chunk has at least so many `Chunk.scores`. None is our own kernel."""

    min_scores: int
    library: AttentionLibrary | None
    # For the steps that a library with `has_fixed_shapes` fits badly.
    fallback: AttentionLibrary | None = None


class _Part(NamedTuple):
    """The sequences from `first` up to `end`, and the kernel that runs them."""

    first: int
    end: int
    prepare: Prepare


class Routes(NamedTuple):
    """Which library runs what. Whatever none takes is left to the back end's own kernel."""

    decode: AttentionLibrary | None = None
    # In rising order.
    prefill: tuple[PrefillRoute, ...] = ()
    # A chunk with fewer queries goes to a library only if they are at least half of its context.
    min_queries: int = 1

    def prepare(self, batch: AttentionBatch, window: int, own: Prepare) -> Attend:
        """Returns a step's attention for every layer. `own` prepares the back end's own kernel."""
        decode = self.decode.prepare_decode if self.decode else own
        if batch.max_query_len == 1:
            return decode(batch)
        # A graph is replayed for other lengths than it was captured with.
        if not batch.host or (batch.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing()):
            return own(batch)
        chunks = chunks_of(batch)
        # The runner puts the decodes first.
        num_decodes = next(seq for seq, chunk in enumerate(chunks) if chunk.query_len > 1)
        prompts = {seq: chunks[seq] for seq in range(num_decodes, len(chunks)) if self._is_prompt(chunks[seq])}
        library = self._library_for(prompts, window)
        scores_taken = _scores_taken(library, prompts, window)
        if not (scores_taken or (self.decode and num_decodes)):
            return own(batch)

        # Our own kernel is faster on decodes alone, so they are never joined to the chunks after them.
        parts = [_Part(0, num_decodes, decode)] if num_decodes else []
        first = num_decodes
        if library:
            for run in _library_runs(scores_taken, num_decodes, len(chunks)):
                parts += [_Part(first, run.start, own), _Part(run.start, run.stop, library.prepare_prefill)]
                first = run.stop
        parts.append(_Part(first, len(chunks), own))
        batches = [(sub_batch(batch, first, end), prepare) for first, end, prepare in parts if first < end]
        return concatenated([(len(part.slots), prepare(part)) for part, prepare in batches if len(part.slots)])

    def scratch_bytes(self, tokens: int) -> int:
        """Returns the most that the libraries allocate in a step of so many tokens, apart from the results."""
        libraries = [self.decode]
        for route in self.prefill:
            libraries += [route.library, route.fallback]
        return max((library.scratch_bytes(tokens) for library in libraries if library), default=0)

    def _is_prompt(self, chunk: Chunk) -> bool:
        """Returns whether a chunk may go to a library."""
        is_padding = not (chunk.query_len and chunk.seq_len)
        return not is_padding and (chunk.query_len >= self.min_queries or 2 * chunk.query_len >= chunk.seq_len)

    def _library_for(self, prompts: dict[int, Chunk], window: int) -> AttentionLibrary | None:
        scores = max((chunk.scores(window) for chunk in prompts.values()), default=0)
        route = next((route for route in reversed(self.prefill) if scores >= route.min_scores), None)
        if not route:
            return None
        if route.fallback:
            library_scores = sum(_scores_taken(route.library, prompts, window).values())
            fallback_scores = sum(_scores_taken(route.fallback, prompts, window).values())
            if library_scores < _MIN_SHARE_TAKEN * fallback_scores:
                return route.fallback
        return route.library


def _scores_taken(library: AttentionLibrary | None, prompts: dict[int, Chunk], window: int) -> dict[int, int]:
    """Returns the scores of each chunk that a library takes, by its place in the batch."""
    return {seq: chunk.scores(window) for seq, chunk in prompts.items() if library and library.takes(chunk)}


def _library_runs(scores_taken: dict[int, int], num_decodes: int, num_seqs: int) -> list[range]:
    """Returns the runs of neighbouring sequences that a library is given: all that it takes, or else the costliest."""
    groups = [list(seqs) for _, seqs in groupby(range(num_decodes, num_seqs), scores_taken.__contains__)]
    runs = [range(seqs[0], seqs[-1] + 1) for seqs in groups if seqs[0] in scores_taken]
    if len(groups) + bool(num_decodes) <= _MAX_PARTS:
        return runs
    return [max(runs, key=lambda run: sum(scores_taken[seq] for seq in run))]
