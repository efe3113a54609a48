"""Drafts with EAGLE: a layer that guesses the model's next state from its last one and the token that this gave."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch
from testbed.real.models.attention.base import Feature, require_feature
from testbed.real.models.config import CheckpointError, parse_config
from testbed.real.models.decoder import Model, feed_forward
from testbed.real.models.weights import arrange
from testbed.real.runner.sampling import argmax
from testbed.real.speculation.head_checkpoint import HeadCheckpoint
from testbed.real.speculation.proposer import DraftInputBuilder, Proposer, ScheduledRequest, draft_sequentially
from testbed.real.worker.weight_offloader import total_bytes

# It shares the model's embedding and head, and does without two norms.
_ABSENT_WEIGHTS = ("model.embed_tokens.weight", "model.norm.weight", "model.layers.0.input_layernorm.weight")


class Eagle(Proposer):
    """Runs EAGLE's layer once for each draft. Its position i pairs state i with token i + 1, so it lags by a token.

    The model's states are cached beside its KV, so that it can go on after a prefix hit, a swap or a fork. The last
    position of a shared block holds the latest request's next token, which can cost the others a draft at most.
    """

    method = "eagle"

    def __init__(self, target: Model, checkpoint: HeadCheckpoint) -> None:
        """Loads the layer. Raises `CheckpointError`."""
        has_eagle3_weights = checkpoint.has("d2t") or checkpoint.has("midlayer.hidden_norm.weight")
        if has_eagle3_weights or "draft_vocab_size" in checkpoint.config:
            raise CheckpointError("EAGLE-3 heads are not supported, only EAGLE's and EAGLE-2's.")
        config = parse_config(checkpoint.config | {"architectures": None}, {})
        require_feature(config.attention, Feature.DRAFTING)
        hidden = target.config.hidden_size
        if config.hidden_size != hidden:
            raise CheckpointError(f"it is for a hidden size of {config.hidden_size}, and --model has {hidden}.")

        def source(name: str, shape: tuple[int, ...]) -> Tensor:
            if name in _ABSENT_WEIGHTS:
                return torch.ones(shape)
            return checkpoint.read(name.removeprefix("model."), shape)

        config = replace(config, vocab_size=1, tie_word_embeddings=True)
        weights = arrange(config, source, target.ops, target.dtype, target.device)
        self._target = target
        self._model = Model(config, weights, target.ops, eager=True)
        self._fc = checkpoint.matrix("fc", hidden, 2 * hidden)
        self.weights = (weights, self._fc)
        self.draft_bytes = total_bytes((weights.layers, weights.attention, self._fc, target.weights.head))

    def allocate(self, num_blocks: int, block_size: int) -> tuple[Tensor, ...]:
        kv = self._model.allocate_kv(num_blocks, block_size)
        assert isinstance(kv, Tensor)
        hidden_size = self._model.config.hidden_size
        state_cache = kv.new_empty(1, 1, num_blocks, block_size, hidden_size, dtype=self._target.dtype)
        return kv, state_cache

    def before_step(self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...]) -> list[Tensor]:
        kv, state_cache = cache
        builder = DraftInputBuilder(requests, kv)
        starts = np.array([scheduled.chunk.start for scheduled in requests])
        token_ids: Tensor
        states: Tensor

        def draft_next(position: int, count: int) -> Tensor:
            nonlocal token_ids, states
            ends = starts[:count] + position
            if position == 0:
                last_token_ids = [scheduled.state.token_ids[-1] for scheduled in requests]
                inputs, batch = builder.batch(ends - 1, ends, last_token_ids)
                token_ids = inputs.known_ids
                states = state_cache.flatten(0, 3).index_select(0, inputs.slots)
            else:
                inputs, batch = builder.batch(ends - 1, ends)
            states = self._forward(token_ids[:count], states[:count], inputs.positions, kv, batch)
            token_ids = argmax(self._target.logits(states)).int()
            return token_ids

        return draft_sequentially(requests, draft_next)

    def after_step(
        self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...], hidden_states: Tensor
    ) -> None:
        """Caches the model's states, and computes the layer's KV from them for the tokens that were kept."""
        kv, state_cache = cache
        states_by_slot = state_cache.flatten(0, 3)
        starts = np.array([scheduled.chunk.start for scheduled in requests])
        ends = starts + np.array([scheduled.chunk.tokens for scheduled in requests])
        slots = DraftInputBuilder(requests, kv).inputs(starts, ends).slots
        states_by_slot.index_copy_(0, slots.long(), hidden_states[: len(slots)].to(states_by_slot.dtype))
        # Rejected drafts are left out, and so is the first token, which follows no state.
        ends = np.minimum(ends, [len(state.token_ids) - chunk.samples for chunk, state, _ in requests])
        starts = np.maximum(starts, 1)
        rows = np.flatnonzero(starts < ends).tolist()
        if not rows:
            return
        token_ids = []
        for row in rows:
            token_ids += requests[row].state.token_ids[starts[row] : ends[row]]
        builder = DraftInputBuilder([requests[row] for row in rows], kv)
        inputs, batch = builder.batch(starts[rows] - 1, ends[rows] - 1, token_ids)
        self._forward(inputs.known_ids, states_by_slot.index_select(0, inputs.slots), inputs.positions, kv, batch)

    def _forward(self, ids: Tensor, states: Tensor, positions: Tensor, kv: Tensor, batch: AttentionBatch) -> Tensor:
        """Returns the guessed next states, for pairs of a token and the state before it."""
        model = self._model
        ops = model.ops
        embedded = ops.embed(ids, self._target.weights.embedding)
        x = ops.linear(torch.cat([embedded, states.to(embedded.dtype)], dim=1), self._fc)
        residual = x.clone()
        metadata = model.build_attention_metadata(positions, batch)
        for index, (layer, attention, layer_kv) in enumerate(zip(model.layers, model.attention, kv, strict=True)):
            normed = ops.add_rms_norm(x, residual, layer.attention_norm, layer.eps) if index else x
            x = feed_forward(ops, attention.forward(ops, normed, layer_kv, metadata[attention.group]), residual, layer)
        return x + residual
