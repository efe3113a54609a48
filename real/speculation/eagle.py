"""Drafts with EAGLE: a layer that guesses the model's next state from its last one and the token that this gave."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch
from testbed.real.models.config import CheckpointError, parse_config
from testbed.real.models.decoder import Model, feed_forward
from testbed.real.models.weights import arrange
from testbed.real.runner.sampling import argmax
from testbed.real.speculation.heads import Heads
from testbed.real.speculation.proposer import Pages, Part, Proposer, draft_in_turn
from testbed.real.worker.weight_offloader import total_bytes

# It shares the model's embedding and head, and does without two norms.
_ABSENT = ("model.embed_tokens.weight", "model.norm.weight", "model.layers.0.input_layernorm.weight")


class Eagle(Proposer):
    """Its position i pairs state i with token i + 1, so it runs a token behind the model.

    The model's states are cached beside its KV, so that it can go on after a prefix hit, a swap or a fork. The last
    position of a shared block holds the latest request's next token, which can cost the others a draft at most.
    """

    method = "eagle"

    def __init__(self, target: Model, stored: Heads) -> None:
        """Raises `CheckpointError`."""
        if stored.has("d2t") or stored.has("midlayer.hidden_norm.weight") or "draft_vocab_size" in stored.config:
            raise CheckpointError("EAGLE-3 heads are not supported, only EAGLE's and EAGLE-2's.")
        config = parse_config(stored.config | {"architectures": None}, {})
        if config.hidden_size != (hidden := target.config.hidden_size):
            raise CheckpointError(f"it is for a hidden size of {config.hidden_size}, and --model has {hidden}.")

        def source(name: str, shape: tuple[int, ...]) -> Tensor:
            return torch.ones(shape) if name in _ABSENT else stored.read(name.removeprefix("model."), shape)

        config = replace(config, vocab_size=1, tie_word_embeddings=True)
        own = arrange(config, source, target.ops, target.dtype, target.device)
        self._target, self._model = target, Model(config, own, target.ops, eager=True)
        self._join = stored.matrix("fc", hidden, 2 * hidden)
        self.weights = own, self._join
        self.draft_bytes = total_bytes((own.layers, self._join, target.weights.head))

    def allocate(self, num_blocks: int, block_size: int) -> tuple[Tensor, ...]:
        kv, hidden = self._model.allocate_kv(num_blocks, block_size), self._model.config.hidden_size
        return kv, kv.new_empty(1, 1, num_blocks, block_size, hidden, dtype=self._target.dtype)

    def before(self, parts: Sequence[Part], cache: tuple[Tensor, ...]) -> None:
        (kv, kept), last = cache, list[Tensor]()
        pages, starts = Pages(parts, kv), np.array([part.chunk.start for part in parts])

        def next_ids(at: int, count: int) -> Tensor:
            known = () if at else [part.generation.token_ids[-1] for part in parts]
            inputs, batch = pages.batch(starts[:count] + at - 1, starts[:count] + at, known)
            ids, states = last or (inputs.known_ids, kept.flatten(0, 3).index_select(0, inputs.slots))
            states = self._forward(ids[:count], states[:count], inputs.positions, kv, batch)
            last[:] = argmax(self._target.logits(states)).int(), states
            return last[0]

        draft_in_turn(parts, next_ids)

    def after(self, parts: Sequence[Part], cache: tuple[Tensor, ...], states: Tensor) -> None:
        kv, kept = cache[0], cache[1].flatten(0, 3)
        starts, ends = np.array([(part.chunk.start, part.chunk.start + part.chunk.tokens) for part in parts]).T
        slots = Pages(parts, kv).inputs(starts, ends).slots
        kept.index_copy_(0, slots.long(), states[: len(slots)].to(kept.dtype))
        # Rejected drafts are left out, and so is the first token, which follows no state.
        ends = np.minimum(ends, [len(part.generation.token_ids) - part.chunk.samples for part in parts])
        starts = np.maximum(starts, 1)
        if not (rows := np.flatnonzero(starts < ends).tolist()):
            return
        known = [token for row in rows for token in parts[row].generation.token_ids[starts[row] : ends[row]]]
        inputs, batch = Pages([parts[row] for row in rows], kv).batch(starts[rows] - 1, ends[rows] - 1, known)
        self._forward(inputs.known_ids, kept.index_select(0, inputs.slots), inputs.positions, kv, batch)

    def _forward(self, ids: Tensor, states: Tensor, positions: Tensor, kv: Tensor, batch: AttentionBatch) -> Tensor:
        model, ops, rotation = self._model, self._model.ops, self._model.rotation(positions)
        embedded = ops.embed(ids, self._target.weights.embedding)
        x = ops.linear(torch.cat([embedded, states.to(embedded.dtype)], dim=1), self._join)
        residual = x.clone()
        metadata = model.build_attention_metadata(batch)
        for index, (layer, layer_kv) in enumerate(zip(model.layers, kv, strict=True)):
            normed = ops.add_rms_norm(x, residual, layer.attention_norm, layer.eps) if index else x
            x = feed_forward(ops, model.attend(index, normed, rotation, layer_kv, metadata), residual, layer)
        return x + residual
