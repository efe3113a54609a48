"""The forward pass of Llama-like models over a flattened batch: the new tokens of all sequences laid end to end."""

import copy
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from testbed.errors import InputError
from testbed.kernels.attention.base import AttentionBackend, AttentionSpec
from testbed.kernels.attention.registry import create_attention_backend
from testbed.kernels.interface import AttentionBatch, KernelBackend, Layers, Rotation
from testbed.kernels.quantization import CACHE_DTYPES, WEIGHT_FORMATS
from testbed.real.models.config import ModelConfig
from testbed.real.models.experts import mix_experts
from testbed.real.models.weights import Weights, large_tensor

FeedForward = Callable[[Tensor, Tensor, Layers], Tensor]
# What each of a model's attention back ends has built for one step.
AttentionMetadata = dict[AttentionBackend, Any]
# With fewer tokens, a compiled function's guards take longer than its kernels.
COMPILED_FROM_TOKENS = 256


def _identity(x: Tensor) -> Tensor:
    return x


def feed_forward(
    ops: KernelBackend,
    attended: Tensor,
    residual: Tensor,
    layer: Layers,
    all_reduce: Callable[[Tensor], Tensor] = _identity,
) -> Tensor:
    """Runs the rest of a layer on attention's result, and returns what the layer adds to the residual stream.

    `all_reduce` adds the partial sums of other devices that share the layer.
    """
    normed = ops.add_rms_norm(all_reduce(ops.linear(attended, layer.out)), residual, layer.mlp_norm, layer.eps)
    if layer.router:
        return all_reduce(mix_experts(ops, normed, layer))
    activated = ops.silu_and_multiply(ops.linear(normed, layer.gate_up))
    return all_reduce(ops.linear(activated, layer.down))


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


def _attention_by_layer(ops: KernelBackend, config: ModelConfig, windows: tuple[int, ...]) -> list[AttentionBackend]:
    """Returns each layer's attention back end. Layers with equal specs share one."""
    specs = [AttentionSpec(config.num_heads, config.num_kv_heads, config.head_dim, window) for window in windows]
    backends = {spec: create_attention_backend(ops.NAME, spec) for spec in set(specs)}
    return [backends[spec] for spec in specs]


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
        qkv = weights.layers.qkv
        # Quantised weights have the model's type in their scales.
        self.dtype = qkv.weight.dtype if qkv.scales is None else qkv.scales.dtype
        self.device = qkv.weight.device
        self.kv_cache_dtype = _cache_format(kv_cache_dtype, config, self.dtype)
        self.kv_dtype = CACHE_DTYPES.get(self.kv_cache_dtype, self.dtype)
        self.quantization = WEIGHT_FORMATS.get(qkv.weight.dtype)
        self.layers = [weights.layers.of_layer(index) for index in range(config.num_layers)]
        self.compiled_feed_forward: FeedForward | None = None
        self._all_reduce: Callable[[Tensor], Tensor] = _identity
        self.attention = _attention_by_layer(ops, config, weights.layers.windows)
        self._attention_backends = list(dict.fromkeys(self.attention))
        self._fused = None
        if not eager and all(backend.supports_fused_layers for backend in self._attention_backends):
            self._fused = ops.fuse_layers(weights.layers, config.num_heads, config.num_kv_heads)
        self._frequencies = torch.tensor(config.rope_frequencies, dtype=torch.float32, device=self.device)

    def with_ops(self, ops: KernelBackend) -> "Model":
        """Returns a model with the same `layers`, in which every operation is a call to `ops`."""
        other = copy.copy(self)
        other.ops = ops
        other._fused = None
        other.compiled_feed_forward = None
        return other

    def describe(self) -> dict[str, str]:
        """Returns its type, and the formats of its weights and KV cache where they differ from that."""
        formats = {"dtype": str(self.dtype).removeprefix("torch.")}
        if self.quantization:
            formats["quantization"] = self.quantization
        if self.kv_cache_dtype != "auto":
            formats["kv_cache_dtype"] = self.kv_cache_dtype
        return formats

    def rotation(self, positions: Tensor) -> Rotation:
        """Returns RoPE's cosines and sines at these positions."""
        angles = positions[:, None] * self._frequencies
        return Rotation(angles.cos(), angles.sin())

    @property
    def supports_graphs(self) -> bool:
        """Whether a CUDA graph can capture every layer's attention."""
        return all(backend.supports_graphs for backend in self._attention_backends)

    @property
    def kv_bytes_per_token(self) -> int:
        return prod(self.kv_shape(num_blocks=1, block_size=1)) * self.kv_dtype.itemsize

    def kv_shape(self, num_blocks: int, block_size: int) -> tuple[int, ...]:
        """Returns the shape of the whole cache: the layers, and then their attention back ends' `cache_shape`."""
        layer_shapes = {backend.cache_shape(num_blocks, block_size) for backend in self._attention_backends}
        assert len(layer_shapes) == 1, "The cache is one tensor, so all layers must give it the same shape."
        return len(self.layers), *layer_shapes.pop()

    def allocate_kv(self, num_blocks: int, block_size: int) -> Tensor:
        """Returns an uninitialised cache, so on a CPU a page costs nothing until it is first written."""
        return large_tensor(self.kv_shape(num_blocks, block_size), self.kv_dtype, self.device)

    def allocate_logits(self, rows: int) -> Tensor:
        return torch.empty(rows, self.config.vocab_size, dtype=torch.float32, device=self.device)

    def forward(
        self, token_ids: Tensor, positions: Tensor, kv: Tensor, batch: AttentionBatch, wanted: Tensor | None = None
    ) -> Tensor:
        """Writes the tokens' keys and values to `kv`, and returns the final states of all, or of those `wanted`."""
        return self._final_states(self.ops.embed(token_ids, self.weights.embedding), positions, kv, batch, wanted)

    def logits(self, hidden_rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Returns float32 `[n, vocab_size]`. It is apart from `forward`, since few of a batch's rows are sampled."""
        if out is None:
            out = self.allocate_logits(len(hidden_rows))
        return self.ops.project(hidden_rows, self.weights.head, out)

    def build_attention_metadata(self, batch: AttentionBatch) -> AttentionMetadata:
        """Returns what `attend` needs to know of a step, in every layer."""
        return {backend: backend.build_metadata(batch) for backend in self._attention_backends}

    def attend(
        self, layer_index: int, normed: Tensor, rotation: Rotation, layer_kv: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """Returns one layer's attention, and writes the tokens to `layer_kv`, its part of the cache."""
        layer = self.layers[layer_index]
        backend = self.attention[layer_index]
        qkv = self.ops.linear(normed, layer.qkv)
        return backend.forward(qkv, rotation, layer.head_norms, layer_kv, metadata[backend])

    def _final_states(
        self, x: Tensor, positions: Tensor, kv: Tensor, batch: AttentionBatch, wanted: Tensor | None
    ) -> Tensor:
        """Runs the layers and the final norm."""
        x, residual = self._run_layers(x, positions, kv, batch, wanted)
        if len(x) == 0:
            return x
        return self.ops.add_rms_norm(x, residual, self.weights.norm, self.config.rms_norm_eps)

    def _run_layers(
        self, x: Tensor, positions: Tensor, kv: Tensor, batch: AttentionBatch, wanted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns what the last layer has yet to add to the residual stream, and that stream."""
        residual = torch.zeros_like(x)
        rotation = self.rotation(positions)
        if self._fused and self._fused.takes(len(x)):
            return self._fused.run(x, residual, rotation, kv, batch, wanted)
        x = self._run_unfused(x, residual, rotation, kv, batch)
        if wanted is None:
            return x, residual
        return x.index_select(0, wanted), residual.index_select(0, wanted)

    def _run_unfused(
        self, x: Tensor, residual: Tensor, rotation: Rotation, kv: Tensor, batch: AttentionBatch
    ) -> Tensor:
        """Runs the layers one kernel at a time. `residual` is updated in place."""
        ops = self.ops
        finish_layer = self.compiled_feed_forward
        if not (finish_layer and batch.max_query_len > 1 and len(x) >= COMPILED_FROM_TOKENS):
            finish_layer = partial(feed_forward, ops, all_reduce=self._all_reduce)
        metadata = self.build_attention_metadata(batch)
        for index, (layer, layer_kv) in enumerate(zip(self.layers, kv, strict=True)):
            normed = ops.add_rms_norm(x, residual, layer.attention_norm, layer.eps)
            x = finish_layer(self.attend(index, normed, rotation, layer_kv, metadata), residual, layer)
        return x
