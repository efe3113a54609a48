"""Piecewise graphs: what lies between two attention calls is captured, and attention runs eagerly between the pieces.

A piece computes each token by itself, so it depends only on the number of tokens, and serves any mix of prompts,
decodes and drafts. Attention gets the real tokens alone, so padding never reaches the cache or another token.
"""

from functools import partial

import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch
from testbed.kernels.timing import Work
from testbed.real.models.decoder import KVCache, Model, feed_forward
from testbed.real.models.norms import add_norm
from testbed.real.worker.graphs.kind import Graphs

_TRIAL_STATES = 64


class PiecewiseGraphs(Graphs):
    """Runs a model's layers as one piece more than there are layers, on fixed buffers."""

    steps = "steps with prompts"

    def __init__(self, model: Model, kv: KVCache, largest: int) -> None:
        super().__init__(model, kv)
        config = model.config
        like = model.weights.norm
        # The first layer's input, and in the end the last layer's output.
        self._x = like.new_zeros(largest, config.hidden_size)
        self._residual = torch.zeros_like(self._x)
        # For each group of layers, what its attention takes and what it gives.
        self._projected = [like.new_zeros(largest, impl.attend_widths[0]) for impl in config.attention_groups]
        self._attended = [like.new_zeros(largest, impl.attend_widths[1]) for impl in config.attention_groups]
        # A trial takes these for its tokens' embeddings, which a later stage of a pipeline does not have.
        generator = torch.Generator().manual_seed(0)
        states = torch.randn(_TRIAL_STATES, config.hidden_size, generator=generator)
        self._trial_states = states.to(like)
        self._layer_caches = tuple(kv)
        self._windows = config.windows

    def run_layers(self, x: Tensor, positions: Tensor, batch: AttentionBatch) -> tuple[Tensor, Tensor]:
        """Returns what the last layer has yet to add to the residual stream, and that stream.

        The next step overwrites both.
        """
        model = self.model
        tokens = len(x)
        size = self.size_for(tokens)
        assert size
        self._x[:tokens] = x
        if tokens < size:
            self._pad(tokens, size)
        metadata = model.build_attention_metadata(positions, batch)
        projected = [buffer[:tokens] for buffer in self._projected]
        attended = [buffer[:tokens] for buffer in self._attended]
        first_piece, *pieces = self._replays[size]
        first_piece()
        layers = zip(model.config.attention, model.attention, self._windows, self._layer_caches, pieces, strict=True)
        for impl, (_, weights, group), window, cache, next_piece in layers:
            attended[group].copy_(impl.attend(weights, window, model.ops, projected[group], cache, metadata[group]))
            next_piece()
        return self._x[:tokens], self._residual[:tokens]

    def works(self, size: int) -> list[Work]:
        self._pad(0, size)
        return [partial(self._piece, size, index) for index in range(len(self.model.layers) + 1)]

    def run(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        x, residual = self.run_layers(self._trial_input(token_ids), positions, batch)
        return x + residual

    def run_eagerly(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        return self._run_model(self.model, token_ids, positions, batch)

    def run_same_kernels(self, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        return self._run_model(self.model.with_ops(self.model.ops), token_ids, positions, batch)

    def _run_model(self, model: Model, token_ids: Tensor, positions: Tensor, batch: AttentionBatch) -> Tensor:
        x, residual = model.run_layers(self._trial_input(token_ids), positions, self.kv, batch)
        return x + residual

    def _trial_input(self, token_ids: Tensor) -> Tensor:
        return self._trial_states.index_select(0, token_ids % _TRIAL_STATES)

    def _pad(self, start: int, end: int) -> None:
        """Zeroes the rows of padding, so that nothing of an earlier step can sway a scale or go to other experts."""
        for buffer in (self._x, *self._attended):
            buffer[start:end].zero_()

    def _piece(self, size: int, index: int) -> None:
        """Runs from the attention of the layer before `index` to the attention of that layer."""
        model = self.model
        ops = model.ops
        residual = self._residual[:size]
        if index == 0:
            residual.zero_()
            x = self._x[:size]
        else:
            _, weights, group = model.attention[index - 1]
            output = model.config.attention[index - 1].project_out(weights, ops, self._attended[group][:size])
            x = feed_forward(ops, output, residual, model.layers[index - 1], model.all_reduce)
        if index == len(model.layers):
            self._x[:size] = x
            return
        layer = model.layers[index]
        _, weights, group = model.attention[index]
        normed = add_norm(ops, x, residual, layer.attention_norm, layer.attention_norm_bias, layer.eps)
        self._projected[group][:size] = model.config.attention[index].project_in(weights, ops, normed)
