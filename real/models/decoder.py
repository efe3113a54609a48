"""The forward pass of a decoder over a flattened batch: the new tokens of all sequences laid end to end."""

import copy
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from testbed.errors import InputError
from testbed.kernels.interface import AttentionBatch, KernelBackend, Layers, Matrix, weights_of_layer
from testbed.kernels.products import ChosenProducts
from testbed.kernels.quantization import CACHE_DTYPES, WEIGHT_FORMATS
from testbed.real.models.attention.base import Feature, FusedDecoder, MetadataBuilder, require_feature
from testbed.real.models.config import ModelConfig
from testbed.real.models.experts import mix_experts
from testbed.real.models.norms import add_norm
from testbed.real.models.weights import Weights, large_tensor

FeedForward = Callable[[Tensor, Tensor, Layers], Tensor]
# Takes the first layer's input, a step's positions and its batch, and returns what `Model.run_layers` does.
LayerRunner = Callable[[Tensor, Tensor, AttentionBatch], tuple[Tensor, Tensor]]
# Each layer's cache. Where all have one shape, they are stacked in one tensor.
KVCache = Tensor | tuple[Tensor, ...]
# With fewer tokens, a compiled function's guards take longer than its kernels.
COMPILED_FROM_TOKENS = 256


class AttentionLayer(NamedTuple):
    """One layer's attention, ready to run."""

    # `AttentionImpl.forward`, with the layer's weights and window given.
    forward: Callable[[KernelBackend, Tensor, Tensor, Any], Tensor]
    weights: Any
    # Which of a step's attention metadata it takes.
    group: int


def _identity(x: Tensor) -> Tensor:
    return x


def feed_forward(
    ops: KernelBackend,
    attended: Tensor,
    residual: Tensor,
    layer: Layers,
    all_reduce: Callable[[Tensor], Tensor] = _identity,
) -> Tensor:
    """Runs the rest of a layer on attention's output, and returns what the layer adds to the residual stream.

    `all_reduce` adds the partial sums of other devices that share the layer.
    """
    normed = add_norm(ops, all_reduce(attended), residual, layer.mlp_norm, layer.mlp_norm_bias, layer.eps)
    if layer.router:
        return all_reduce(mix_experts(ops, normed, layer))
    widened = ops.linear(normed, layer.gate_up)
    activated = ops.silu_and_multiply(widened) if layer.is_gated else functional.gelu(widened, approximate="tanh")
    return all_reduce(ops.linear(activated, layer.down))


def _unstack_layers(config: ModelConfig, weights: Weights) -> list[Layers]:
    """Returns views of each layer's weights."""
    by_layer: dict[int, Layers] = {}
    for group, stack in zip(config.mlp_groups, weights.by_mlp_group, strict=True):
        by_layer |= {index: stack.of_layer(place) for place, index in enumerate(group.layers)}
    return [by_layer[index] for index in sorted(by_layer)]


def _cache_format(kv_cache_dtype: str, config: ModelConfig, dtype: torch.dtype) -> str:
    """Resolves `--kv-cache-dtype` to a key of `CACHE_DTYPES`, or to auto for the model's type. Raises `InputError`."""
    if kv_cache_dtype == "auto":
        return "fp8" if config.quant_config and config.quant_config.quantizes_kv else "auto"
    if kv_cache_dtype in CACHE_DTYPES:
        return kv_cache_dtype
    if getattr(torch, kv_cache_dtype) != dtype:
        raise InputError(
            f"--kv-cache-dtype {kv_cache_dtype} differs from the model's {str(dtype).removeprefix('torch.')}, "
            f"and the real engine converts KV only to FP8. Add --dtype {kv_cache_dtype}."
        )
    return "auto"


class Model:
    """A decoder's weights, with the kernels and attention back ends that run them."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        ops: KernelBackend,
        eager: bool = False,
        kv_cache_dtype: str = "auto",
    ) -> None:
        """With `eager` it calls each kernel from Python, even where the back end can run all layers in one call."""
        self.config = config
        self.weights = weights
        self.ops = ops
        # The sizes of the whole model, where `config` has those of a shard.
        self.whole = config
        down = weights.layers.down
        # Quantised weights have the model's type in their scales.
        self.dtype = down.weight.dtype if down.scales is None else down.scales.dtype
        self.device = down.weight.device
        self.kv_cache_dtype = _cache_format(kv_cache_dtype, config, self.dtype)
        if self.kv_cache_dtype != "auto":
            require_feature(config.attention, Feature.QUANTIZED_CACHE)
        self.kv_dtype = CACHE_DTYPES.get(self.kv_cache_dtype, self.dtype)
        self.quantization = WEIGHT_FORMATS.get(down.weight.dtype)
        self.layers = _unstack_layers(config, weights)
        self.compiled_feed_forward: FeedForward | None = None
        # Adds, in place, the partial sums of the other devices that share its layers.
        self.all_reduce: Callable[[Tensor], Tensor] = _identity
        self._layer_runner: LayerRunner | None = None
        self.metadata_builders: list[MetadataBuilder] = []
        self.attention = self._prepare_attention()
        self._fused: FusedDecoder | None = None
        if not eager and len(weights.attention) == 1 and not config.layer_norm:
            self._fused = config.attention[0].fuse_layers(ops, weights.layers, weights.attention[0])

    def _prepare_attention(self) -> list[AttentionLayer]:
        """Makes each group's metadata builder, and returns each layer's attention."""
        windows = self.config.windows
        by_layer = {}
        for group, (impl, indices) in enumerate(self.config.attention_groups.items()):
            group_windows = {windows[index] for index in indices}
            self.metadata_builders.append(impl.metadata_builder(self.ops, self.device, group_windows))
            for place, index in enumerate(indices):
                weights = weights_of_layer(self.weights.attention[group], place)
                by_layer[index] = AttentionLayer(partial(impl.forward, weights, windows[index]), weights, group)
        return [by_layer[index] for index in sorted(by_layer)]

    def matrix(self, layer_index: int, name: str) -> Matrix:
        """Returns the matrix of that name in a layer's attention or MLP."""
        if name in self.config.attention[layer_index].matrices():
            return getattr(self.attention[layer_index].weights, name)
        return getattr(self.layers[layer_index], name)

    def with_ops(self, ops: KernelBackend) -> "Model":
        """Returns a model with the same `layers`, in which every operation is a call to `ops`."""
        other = copy.copy(self)
        other.ops = ops
        other._fused = None
        other.compiled_feed_forward = None
        return other

    def with_layers(self, runner: LayerRunner) -> "Model":
        """Returns a model whose layers `runner` computes, on the cache that it was made for."""
        other = copy.copy(self)
        other._layer_runner = runner
        return other

    def on_any_rank(self, is_true: bool) -> bool:
        """Returns whether something is true on any device that shares its layers. All of them must ask at once."""
        votes = torch.tensor([float(is_true)], device=self.device)
        return bool(self.all_reduce(votes))

    def use_fused_layers(self, fused: FusedDecoder) -> None:
        """Lets `fused` run all layers of the steps that it takes. Call this before any graph is captured."""
        self._fused = fused

    def describe(self) -> dict[str, str]:
        """Returns its type, and the formats of its weights, activations and KV cache where they differ from that."""
        formats = {"dtype": str(self.dtype).removeprefix("torch.")}
        if self.quantization:
            formats["quantization"] = self.quantization
        if isinstance(self.ops, ChosenProducts):
            formats |= self.ops.describe()
        if self.kv_cache_dtype != "auto":
            formats["kv_cache_dtype"] = self.kv_cache_dtype
        return formats

    @property
    def supports_graphs(self) -> bool:
        """Whether a CUDA graph can capture every layer's attention."""
        return all(impl.supports_graphs(self.ops) for impl in self.config.attention_groups)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(map(prod, self._cache_shapes(num_blocks=1, block_size=1))) * self.kv_dtype.itemsize

    def allocate_kv(self, num_blocks: int, block_size: int) -> KVCache:
        """Returns a cache. On a CPU it is uninitialised, so that a page costs nothing until it is first written."""
        shapes = self._cache_shapes(num_blocks, block_size)
        if len(set(shapes)) == 1:
            return self._new_cache((len(shapes), *shapes[0]))
        return tuple(map(self._new_cache, shapes))

    def _new_cache(self, shape: tuple[int, ...]) -> Tensor:
        cache = large_tensor(shape, self.kv_dtype, self.device)
        # Other libraries' kernels read whole blocks, and a weight of zero does not cancel a NaN.
        return cache.zero_() if cache.is_cuda else cache

    def _cache_shapes(self, num_blocks: int, block_size: int) -> list[tuple[int, ...]]:
        return [impl.cache_shape(self.ops, num_blocks, block_size) for impl in self.config.attention]

    def allocate_logits(self, rows: int) -> Tensor:
        return torch.empty(rows, self.config.vocab_size, dtype=torch.float32, device=self.device)

    def forward(
        self, token_ids: Tensor, positions: Tensor, kv: KVCache, batch: AttentionBatch, wanted: Tensor | None = None
    ) -> Tensor:
        """Writes the tokens' keys and values to `kv`, and returns the final states of all, or of those `wanted`."""
        x = self._first_input(self.ops.embed(token_ids, self.weights.embedding), positions)
        return self._final_states(x, positions, kv, batch, wanted)

    def logits(self, hidden_rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Returns float32 `[n, vocab_size]`. It is apart from `forward`, since few of a batch's rows are sampled."""
        if out is None:
            out = self.allocate_logits(len(hidden_rows))
        return self.ops.project(hidden_rows, self.weights.head, out)

    def build_attention_metadata(self, positions: Tensor, batch: AttentionBatch) -> list[Any]:
        """Returns what each group of layers needs to know of a step."""
        return [build(positions, batch) for build in self.metadata_builders]

    def _first_input(self, embedded: Tensor, positions: Tensor) -> Tensor:
        """Returns the tokens' embeddings with any learned positions added, and after any norm."""
        weights = self.weights
        table = weights.position_embedding
        if table is not None:
            # No request passes the table's end, but a trial step at start-up may.
            embedded = embedded + table.index_select(0, positions.clamp(0, len(table) - 1))
        if weights.embedding_norm:
            weight, bias = weights.embedding_norm
            embedded = functional.layer_norm(embedded, weight.shape, weight, bias, self.config.rms_norm_eps)
        return embedded

    def _final_states(
        self, x: Tensor, positions: Tensor, kv: KVCache, batch: AttentionBatch, wanted: Tensor | None
    ) -> Tensor:
        """Runs the layers and the final norm."""
        x, residual = self.run_layers(x, positions, kv, batch, wanted)
        if len(x) == 0:
            return x
        return add_norm(self.ops, x, residual, self.weights.norm, self.weights.norm_bias, self.config.rms_norm_eps)

    def run_layers(
        self, x: Tensor, positions: Tensor, kv: KVCache, batch: AttentionBatch, wanted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns what the last layer has yet to add to the residual stream, and that stream."""
        fused = self._fused
        if self._layer_runner:
            x, residual = self._layer_runner(x, positions, batch)
        elif fused and fused.layers.takes(len(x)):
            assert isinstance(kv, Tensor)
            return fused.layers.run(x, torch.zeros_like(x), fused.rotation(positions), kv, batch, wanted)
        else:
            residual = torch.zeros_like(x)
            x = self._run_unfused(x, residual, positions, kv, batch)
        if wanted is None:
            return x, residual
        return x.index_select(0, wanted), residual.index_select(0, wanted)

    def _run_unfused(
        self, x: Tensor, residual: Tensor, positions: Tensor, kv: KVCache, batch: AttentionBatch
    ) -> Tensor:
        """Runs the layers one kernel at a time. `residual` is updated in place."""
        ops = self.ops
        finish_layer = self.compiled_feed_forward
        if not (finish_layer and batch.max_query_len > 1 and len(x) >= COMPILED_FROM_TOKENS):
            finish_layer = partial(feed_forward, ops, all_reduce=self.all_reduce)
        metadata = self.build_attention_metadata(positions, batch)
        for layer, (attend, _, group), layer_kv in zip(self.layers, self.attention, kv, strict=True):
            normed = add_norm(ops, x, residual, layer.attention_norm, layer.attention_norm_bias, layer.eps)
            x = finish_layer(attend(ops, normed, layer_kv, metadata[group]), residual, layer)
        return x
