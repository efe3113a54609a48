"""Drafts with a smaller model of the same vocabulary."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from testbed.real.models.decoder import Model
from testbed.real.runner.sampling import argmax
from testbed.real.speculation.proposer import Pages, Part, Proposer, draft_in_turn
from testbed.real.worker.weight_offloader import total_bytes


class DraftModel(Proposer):
    """A step's last draft never passes through it, so its next pass starts a token early.

    Only a draft that fills a block is made up for at once, since other requests may hit that block.
    """

    method = "draft_model"

    def __init__(self, model: Model) -> None:
        self._model, self.weights = model, model.weights
        self.draft_bytes = total_bytes((model.weights.layers, model.weights.head))

    def allocate(self, num_blocks: int, block_size: int) -> tuple[Tensor, ...]:
        return (self._model.allocate_kv(num_blocks, block_size),)

    def before(self, parts: Sequence[Part], cache: tuple[Tensor, ...]) -> None:
        (kv,), model = cache, self._model
        pages, starts, last = Pages(parts, kv), np.array([part.chunk.start for part in parts]), list[Tensor]()

        def next_ids(at: int, count: int) -> Tensor:
            if at:
                inputs, batch = pages.batch(starts[:count] + at, starts[:count] + at + 1)
                states = model.forward(last.pop()[:count], inputs.positions, kv, batch)
            else:
                states = self._read(parts, pages, starts, starts + 1, kv)
            last.append(argmax(model.logits(states)).int())
            return last[0]

        draft_in_turn(parts, next_ids)

    def after(self, parts: Sequence[Part], cache: tuple[Tensor, ...], states: Tensor) -> None:
        (kv,), behind, spans = cache, [], []
        for part in parts:
            chunk, end = part.chunk, part.chunk.start + part.chunk.tokens
            if not chunk.drafts or (len(part.generation.token_ids) > end and end % kv.shape[-2] == 0):
                behind.append(part)
                spans.append((chunk.start + chunk.drafts, end))
        if behind:
            starts, ends = np.array(spans).T
            self._read(behind, Pages(behind, kv), starts, ends, kv)

    def _read(self, parts: Sequence[Part], pages: Pages, starts: np.ndarray, ends: np.ndarray, kv: Tensor) -> Tensor:
        """Passes known tokens through, and gives each part's last state."""
        starts = starts - (starts % pages.block_size > 0)
        known = (part.generation.token_ids[start:end] for part, start, end in zip(parts, starts, ends, strict=True))
        inputs, batch = pages.batch(starts, ends, [token for own in known for token in own])
        return self._model.forward(inputs.known_ids, inputs.positions, kv, batch).index_select(0, inputs.logits_indices)
