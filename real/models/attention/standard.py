"""Multi-head and grouped-query attention with RoPE, over the full context or a sliding window."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from testbed.kernels.attention.base import AttentionBackend, AttentionSpec
from testbed.kernels.attention.registry import create_attention_backend
from testbed.kernels.check import wrong_attention_kernels
from testbed.kernels.interface import AttentionBatch, AttentionWeights, KernelBackend, Layers, Rotation
from testbed.models.mixers.base import Mixer
from testbed.models.mixers.standard import StandardAttention
from testbed.real.models.attention.base import (
    AttentionImpl,
    Cut,
    Feature,
    FusedDecoder,
    FusedMatrix,
    LayerReader,
    MetadataBuilder,
    UnsupportedAttentionError,
)
from testbed.real.models.rope import ROPE_TYPES, inverse_frequencies, rotation_at

# A step's rotation, and for each window its back end with what that has built.
_Metadata = tuple[Rotation, dict[int, tuple[AttentionBackend, Any]]]


@dataclass(frozen=True)
class StandardMetadataBuilder:
    """Prepares each step for a group of layers. It holds their back ends, one for each window."""

    rotation: Callable[[Tensor], Rotation]
    backends: list[AttentionBackend]

    def __call__(self, positions: Tensor, batch: AttentionBatch) -> _Metadata:
        by_window = {backend.spec.window: (backend, backend.build_metadata(batch)) for backend in self.backends}
        return self.rotation(positions), by_window


@dataclass(frozen=True, kw_only=True)
class StandardAttentionImpl(AttentionImpl):
    """Projects queries, keys and values with one matrix, and has an `AttentionBackend` cache them and attend."""

    features = tuple(Feature)

    # Radians per position, for each pair of a head's dimensions. All are 0 in a layer without RoPE.
    rope_frequencies: tuple[float, ...]
    # Whether each head's query and key are normalised, as in Qwen3.
    head_norms: bool = False
    rms_norm_eps: float = 0.0
    qkv_bias: bool = False
    out_bias: bool = False

    @classmethod
    def from_config(cls, mixer: Mixer, raw: dict[str, Any], hf_config: Any) -> Self:
        refuse_unsupported_mixer(mixer)
        _refuse_unsupported_rope(raw)
        family = hf_config.model_type
        attention_bias = family in ("llama", "qwen3", "qwen3_moe", "smollm3") and hf_config.attention_bias
        return cls(
            mixer=mixer,
            hidden_size=hf_config.hidden_size,
            rope_frequencies=tuple(inverse_frequencies(mixer.head_dim, hf_config.rope_parameters).tolist()),
            head_norms=family in ("qwen3", "qwen3_moe"),
            rms_norm_eps=hf_config.rms_norm_eps,
            qkv_bias=attention_bias or family == "qwen2",
            out_bias=attention_bias,
        )

    def load(self, reader: LayerReader) -> AttentionWeights:
        matrices = self.matrices()
        qkv = reader.linear(self.module, *matrices["qkv"], self.qkv_bias)
        out = reader.linear(self.module, *matrices["out"], self.out_bias)
        query_norm = key_norm = None
        if self.head_norms:
            query_norm = reader.tensor(f"{self.module}.q_norm.weight", self.mixer.head_dim)
            key_norm = reader.tensor(f"{self.module}.k_norm.weight", self.mixer.head_dim)
        return AttentionWeights(qkv, query_norm, key_norm, out, self.rms_norm_eps)

    def cache_shape(self, ops: KernelBackend, num_blocks: int, block_size: int) -> tuple[int, ...]:
        return self._backend(ops).cache_shape(num_blocks, block_size)

    def metadata_builder(self, ops: KernelBackend, device: torch.device, windows: Collection[int]) -> MetadataBuilder:
        return StandardMetadataBuilder(self.rotation(device), [self._backend(ops, window) for window in windows])

    def forward(
        self, weights: AttentionWeights, window: int, ops: KernelBackend, x: Tensor, cache: Tensor, metadata: _Metadata
    ) -> Tensor:
        attended = self.attend(weights, window, ops, self.project_in(weights, ops, x), cache, metadata)
        return self.project_out(weights, ops, attended)

    def project_in(self, weights: AttentionWeights, ops: KernelBackend, x: Tensor) -> Tensor:
        return ops.linear(x, weights.qkv)

    def attend(
        self, weights: AttentionWeights, window: int, ops: KernelBackend, x: Tensor, cache: Tensor, metadata: _Metadata
    ) -> Tensor:
        rotation, by_window = metadata
        backend, backend_metadata = by_window[window]
        return backend.forward(x, rotation, weights.head_norms, cache, backend_metadata)

    def project_out(self, weights: AttentionWeights, ops: KernelBackend, attended: Tensor) -> Tensor:
        return ops.linear(attended, weights.out)

    @property
    def attend_widths(self) -> tuple[int, int]:
        matrices = self.matrices()
        return sum(matrices["qkv"].outputs_by_projection.values()), matrices["out"].inputs

    def unused_tensors(self) -> list[str]:
        is_used = {
            **{f"{name}_proj.bias": self.qkv_bias for name in "qkv"},
            **{f"{name}_norm.weight": self.head_norms for name in "qk"},
            "o_proj.bias": self.out_bias,
        }
        return [name for name, used in is_used.items() if not used]

    def matrices(self) -> dict[str, FusedMatrix]:
        query_size = self.num_heads * self.mixer.head_dim
        kv_size = len(self.kv_heads) * self.mixer.head_dim
        return {
            "qkv": FusedMatrix(self.hidden_size, {"q_proj": query_size, "k_proj": kv_size, "v_proj": kv_size}),
            "out": FusedMatrix(query_size, {"o_proj": self.hidden_size}),
        }

    def cut(self, projection: str) -> Cut | None:
        if projection in ("k_proj", "v_proj"):
            heads = self.kv_heads
            all_heads = self.mixer.num_kv_heads
        elif projection in ("q_proj", "o_proj"):
            heads = range(self.tp_rank * self.num_heads, (self.tp_rank + 1) * self.num_heads)
            all_heads = self.mixer.num_heads
        else:
            return None
        head_dim = self.mixer.head_dim
        span = slice(heads.start * head_dim, heads.stop * head_dim)
        return Cut(of_inputs=projection == "o_proj", span=span, full_size=all_heads * head_dim)

    def supports_graphs(self, ops: KernelBackend) -> bool:
        return self._backend(ops).supports_graphs

    def fuse_layers(self, ops: KernelBackend, layers: Layers, weights: AttentionWeights) -> FusedDecoder | None:
        if not self._backend(ops).supports_fused_layers:
            return None
        fused = ops.fuse_layers(layers, weights, self.num_heads, len(self.kv_heads))
        if not fused:
            return None
        return FusedDecoder(fused, self.rotation(weights.qkv.weight.device))

    def wrong_kernels(
        self, ops: KernelBackend, like: Tensor, kv_dtype: torch.dtype, block_size: int, window: int
    ) -> list[str]:
        heads = (self.num_heads, len(self.kv_heads), self.mixer.head_dim)
        return wrong_attention_kernels(ops, like, heads, block_size, window, self.head_norms, kv_dtype)

    def rotation(self, device: torch.device) -> Callable[[Tensor], Rotation]:
        """Returns what makes a step's rotation from its positions."""
        return partial(rotation_at, self._frequencies(device))

    def _backend(self, ops: KernelBackend, window: int = 0) -> AttentionBackend:
        spec = AttentionSpec(self.num_heads, len(self.kv_heads), self.mixer.head_dim, window)
        return create_attention_backend(ops.NAME, spec)

    def _frequencies(self, device: torch.device) -> Tensor:
        return torch.tensor(self.rope_frequencies, dtype=torch.float32, device=device)


def refuse_unsupported_mixer(mixer: Mixer) -> None:
    """Raises `UnsupportedAttentionError` if a field beyond the sizes is set, or if a head's dimensions do not pair."""
    if mixer != StandardAttention(mixer.num_heads, mixer.num_kv_heads, mixer.head_dim, window=0):
        raise UnsupportedAttentionError(f"layers with {mixer} are not supported.")
    if mixer.head_dim % 2:
        raise UnsupportedAttentionError("head_dim must be even.")


def _refuse_unsupported_rope(raw: dict[str, Any]) -> None:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ROPE_TYPES:
        raise UnsupportedAttentionError(f"the RoPE type {rope_type} is not supported, only {', '.join(ROPE_TYPES)}.")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise UnsupportedAttentionError("a partial_rotary_factor other than 1 is not supported.")
