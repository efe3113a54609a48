"""Shares a step's sequences among the kernels that were chosen for decodes and for prompts."""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import torch

from testbed.kernels.attention.library import Attend, AttentionLibrary, Chunk, chunks_of, concatenated, sub_batch
from testbed.kernels.interface import AttentionBatch

Prepare = Callable[[AttentionBatch], Attend]

# Each part of a step is another launch in every layer, so a step that falls into more is left whole.
_MAX_PARTS = 4


class PrefillRoute(NamedTuple):
    """The library for steps whose costliest chunk has at least so many `Chunk.scores`. None is our own kernel."""

    min_scores: int
    library: AttentionLibrary | None


class Routes(NamedTuple):
    """Which library runs what. Whatever none takes is left to the back end's own kernel."""

    decode: AttentionLibrary | None = None
    # In rising order.
    prefill: tuple[PrefillRoute, ...] = ()
    # A step with no longer chunk, such as one with only drafts, has no prompt worth a library.
    min_prompt_tokens: int = 2

    def prepare(self, batch: AttentionBatch, window: int, own: Prepare) -> Attend:
        """Returns a step's attention for every layer. `own` prepares the back end's own kernel."""
        decode = self.decode.prepare_decode if self.decode else own
        if batch.max_query_len == 1:
            return decode(batch)
        # A graph is replayed for other lengths than it was captured with.
        if not batch.host or (batch.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing()):
            return own(batch)
        chunks = chunks_of(batch)
        library = self._library_for(chunks, window)
        if not (library or self.decode):
            return own(batch)

        # The runner puts the decodes first.
        num_decodes = next(seq for seq, chunk in enumerate(chunks) if chunk.query_len > 1)
        kernels = [decode] * num_decodes
        for chunk in chunks[num_decodes:]:
            is_padding = not (chunk.query_len and chunk.seq_len)
            kernels.append(library.prepare_prefill if library and not is_padding and library.takes(chunk) else own)
        # Our own kernel is faster on decodes alone, so they are never joined to the chunks after them.
        runs = [list(run) for _, run in groupby(range(len(chunks)), lambda seq: (seq < num_decodes, kernels[seq]))]
        if set(kernels) == {own} or len(runs) > _MAX_PARTS:
            return own(batch)
        parts = [(sub_batch(batch, run[0], run[-1] + 1), kernels[run[0]]) for run in runs]
        return concatenated([(len(part.slots), prepare(part)) for part, prepare in parts if len(part.slots)])

    def scratch_bytes(self, tokens: int) -> int:
        """Returns the most that the libraries allocate in a step of so many tokens, apart from the results."""
        libraries = [self.decode, *(route.library for route in self.prefill)]
        return max((library.scratch_bytes(tokens) for library in libraries if library), default=0)

    def _library_for(self, chunks: list[Chunk], window: int) -> AttentionLibrary | None:
        scores = max((chunk.scores(window) for chunk in chunks if chunk.query_len >= self.min_prompt_tokens), default=0)
        return next((route.library for route in reversed(self.prefill) if scores >= route.min_scores), None)
