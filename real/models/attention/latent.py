"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3.

The cache holds a token's latent and one rotated key, which all heads share. It is never expanded to keys and values:
each head's query is projected into the latent space, and its result out of it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch, KernelBackend, Matrix, Rotation
from testbed.kernels.latent import LatentKernels, latent_kernels
from testbed.kernels.latent.check import wrong_latent_kernels
from testbed.kernels.reference.dense import rms_norm
from testbed.models.mixers.base import Mixer
from testbed.models.mixers.latent import LatentAttention
from testbed.real.models.attention.base import (
    AttentionImpl,
    Cut,
    Feature,
    FusedMatrix,
    LayerReader,
    MetadataBuilder,
    UnsupportedAttentionError,
)
from testbed.real.models.rope import inverse_frequencies, rotation_at
from testbed.real.models.yarn import Yarn, apply_yarn

_FAMILIES = ("deepseek_v2", "deepseek_v3")
# Of the latents' norms. DeepSeek's code and transformers have this whatever `rms_norm_eps` says.
_NORM_EPS = 1e-6


class LatentWeights(NamedTuple):
    """The weights of latent attention, stacked over the layers."""

    # Both are None where queries are projected straight from the layer's input.
    query_down: Matrix | None
    query_norm: Tensor | None
    query: Matrix
    kv_down: Matrix
    kv_norm: Tensor
    # `[heads * (qk_nope_head_dim + v_head_dim), kv_lora_rank]`: each head's rows for keys, and then for values.
    kv_up: Tensor
    out: Matrix


class _Metadata(NamedTuple):
    rotation: Rotation
    batch: AttentionBatch
    kernels: LatentKernels


@dataclass(frozen=True, kw_only=True)
class LatentAttentionImpl(AttentionImpl):
    """Ranks share out the heads, and each holds the whole cache."""

    features = (Feature.TENSOR_PARALLEL, Feature.QUANTIZED_WEIGHTS)

    mixer: LatentAttention
    # Radians per position, for each pair of the dimensions that turn.
    rope_frequencies: tuple[float, ...]
    # Whether a pair's dimensions are neighbours, and not one in each half.
    rope_interleave: bool
    rotation_gain: float
    score_scale: float
    # Whether the projections down to the latents, and the output's, have biases.
    has_bias: bool

    @classmethod
    def from_config(cls, mixer: Mixer, raw: dict[str, Any], hf_config: Any) -> Self:
        assert isinstance(mixer, LatentAttention)
        family = hf_config.model_type
        if family not in _FAMILIES:
            raise UnsupportedAttentionError(f"layers with LatentAttention are not supported in a {family} model.")
        if mixer.output_gate:
            raise UnsupportedAttentionError("attn_output_gate is not supported.")
        if mixer.qk_rope_head_dim % 2:
            raise UnsupportedAttentionError("qk_rope_head_dim must be even.")
        rope = _read_rope(mixer.qk_rope_head_dim, hf_config.rope_parameters)
        return cls(
            mixer=mixer,
            hidden_size=hf_config.hidden_size,
            rope_frequencies=tuple(rope.frequencies.tolist()),
            rope_interleave=family == "deepseek_v2" or bool(hf_config.rope_interleave),
            rotation_gain=rope.rotation_gain,
            score_scale=rope.score_gain * (mixer.qk_nope_head_dim + mixer.qk_rope_head_dim) ** -0.5,
            has_bias=hf_config.attention_bias,
        )

    def load(self, reader: LayerReader) -> LatentWeights:
        mixer = self.mixer
        module = self.module
        matrices = self.matrices()
        query_down = query_norm = None
        if mixer.q_lora_rank:
            query_down = reader.linear(module, *matrices["query_down"], self.has_bias)
            query_norm = reader.tensor(f"{module}.q_a_layernorm.weight", mixer.q_lora_rank)
        expanded_size = self.num_heads * self._head_sizes["kv_b_proj"]
        return LatentWeights(
            query_down=query_down,
            query_norm=query_norm,
            query=reader.linear(module, *matrices["query"], has_bias=False),
            kv_down=reader.linear(module, *matrices["kv_down"], self.has_bias),
            kv_norm=reader.tensor(f"{module}.kv_a_layernorm.weight", mixer.kv_lora_rank),
            kv_up=reader.plain_matrix(f"{module}.kv_b_proj", expanded_size, mixer.kv_lora_rank),
            out=reader.linear(module, *matrices["out"], self.has_bias),
        )

    def cache_shape(self, ops: KernelBackend, num_blocks: int, block_size: int) -> tuple[int, ...]:
        return 1, num_blocks, block_size, self._entry_size

    def metadata_builder(self, ops: KernelBackend, device: torch.device, windows: Collection[int]) -> MetadataBuilder:
        frequencies = torch.tensor(self.rope_frequencies, dtype=torch.float32, device=device)
        kernels = latent_kernels(ops.NAME)

        def build(positions: Tensor, batch: AttentionBatch) -> _Metadata:
            cos, sin = rotation_at(frequencies, positions)
            return _Metadata(Rotation(cos * self.rotation_gain, sin * self.rotation_gain), batch, kernels)

        return build

    def forward(
        self, weights: LatentWeights, window: int, ops: KernelBackend, x: Tensor, cache: Tensor, metadata: _Metadata
    ) -> Tensor:
        mixer = self.mixer
        rotation, batch, kernels = metadata
        latent, key = ops.linear(x, weights.kv_down).split([mixer.kv_lora_rank, mixer.qk_rope_head_dim], dim=1)
        entries = torch.cat([_norm(latent, weights.kv_norm), self._rotate(key[:, None], rotation)[:, 0]], dim=1)
        kernels.store(entries, cache, batch.slots)

        by_head = weights.kv_up.unflatten(0, (self.num_heads, -1))
        key_up, value_up = by_head.split([mixer.qk_nope_head_dim, mixer.v_head_dim], dim=1)
        query = self._query(weights, ops, x)
        unrotated, to_rotate = query.split([mixer.qk_nope_head_dim, mixer.qk_rope_head_dim], dim=2)
        latent_query = torch.einsum("thd,hdr->thr", unrotated, key_up)
        query = torch.cat([latent_query, self._rotate(to_rotate, rotation)], dim=2).contiguous()

        attended = kernels.attend(query, cache, batch, mixer.kv_lora_rank, self.score_scale)
        values = torch.einsum("thr,hdr->thd", attended, value_up)
        return ops.linear(values.flatten(1).contiguous(), weights.out)

    def _query(self, weights: LatentWeights, ops: KernelBackend, x: Tensor) -> Tensor:
        """Returns `[T, heads, qk_nope_head_dim + qk_rope_head_dim]`."""
        if weights.query_down and weights.query_norm is not None:
            x = _norm(ops.linear(x, weights.query_down), weights.query_norm)
        return ops.linear(x, weights.query).unflatten(1, (self.num_heads, -1))

    def _rotate(self, heads: Tensor, rotation: Rotation) -> Tensor:
        """Applies RoPE. The result's pairs lie one in each half, which changes no product of a query and a key."""
        if self.rope_interleave:
            first, second = heads.unflatten(2, (-1, 2)).unbind(3)
        else:
            first, second = heads.chunk(2, dim=2)
        turned = torch.complex(first.float(), second.float()) * torch.complex(*rotation)[:, None]
        return torch.cat([turned.real, turned.imag], dim=2).to(heads.dtype)

    def unused_tensors(self) -> list[str]:
        without_bias = ["q_proj", "q_b_proj", "kv_b_proj"]
        if not self.has_bias:
            without_bias += ["q_a_proj", "kv_a_proj_with_mqa", "o_proj"]
        return [f"{name}.bias" for name in without_bias]

    def matrices(self) -> dict[str, FusedMatrix]:
        hidden_size = self.hidden_size
        query_rank = self.mixer.q_lora_rank
        query_size = self.num_heads * self._head_sizes["q_proj"]
        matrices = {
            "query": FusedMatrix(hidden_size, {"q_proj": query_size}),
            "kv_down": FusedMatrix(hidden_size, {"kv_a_proj_with_mqa": self._entry_size}),
            "out": FusedMatrix(self.num_heads * self.mixer.v_head_dim, {"o_proj": hidden_size}),
        }
        if query_rank:
            matrices["query_down"] = FusedMatrix(hidden_size, {"q_a_proj": query_rank})
            matrices["query"] = FusedMatrix(query_rank, {"q_b_proj": query_size})
        return matrices

    def cut(self, projection: str) -> Cut | None:
        if projection not in self._head_sizes:
            return None
        size = self.num_heads * self._head_sizes[projection]
        span = slice(self.tp_rank * size, (self.tp_rank + 1) * size)
        return Cut(of_inputs=projection == "o_proj", span=span, full_size=size * self.tp_size)

    def wrong_kernels(
        self, ops: KernelBackend, like: Tensor, kv_dtype: torch.dtype, block_size: int, window: int
    ) -> list[str]:
        mixer = self.mixer
        return wrong_latent_kernels(ops, like, self.num_heads, mixer.kv_lora_rank, mixer.qk_rope_head_dim, block_size)

    @property
    def _entry_size(self) -> int:
        return self.mixer.cache_values_per_token(self.tp_size)

    @property
    def _head_sizes(self) -> dict[str, int]:
        """One head's part of each projection that ranks share out."""
        mixer = self.mixer
        query_size = mixer.qk_nope_head_dim + mixer.qk_rope_head_dim
        return {
            "q_proj": query_size,
            "q_b_proj": query_size,
            "kv_b_proj": mixer.qk_nope_head_dim + mixer.v_head_dim,
            "o_proj": mixer.v_head_dim,
        }


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight, _NORM_EPS).to(x.dtype)


def _read_rope(rope_dim: int, rope: dict[str, Any]) -> Yarn:
    rope_type = rope["rope_type"]
    if rope_type not in ("default", "yarn"):
        raise UnsupportedAttentionError(f"the RoPE type {rope_type} is not supported here, only default and yarn.")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise UnsupportedAttentionError("latent attention takes no partial_rotary_factor other than 1.")
    frequencies = inverse_frequencies(rope_dim, rope | {"rope_type": "default"})
    if rope_type == "yarn":
        return apply_yarn(frequencies, rope)
    return Yarn(frequencies, rotation_gain=1.0, score_gain=1.0)
