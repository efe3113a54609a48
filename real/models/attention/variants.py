"""Standard attention in the families that give tokens their positions otherwise than Llama does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from testbed.kernels.attention.alibi import AlibiAttention, alibi_slopes
from testbed.kernels.attention.base import AttentionBackend, AttentionSpec
from testbed.kernels.interface import KernelBackend, Rotation
from testbed.models.mixers.base import Mixer
from testbed.real.models.attention.base import Feature, UnsupportedAttentionError
from testbed.real.models.attention.standard import StandardAttentionImpl, refuse_unsupported_mixer
from testbed.real.models.rope import inverse_frequencies, scaled_rotation_at

# Adapters and EAGLE's heads are read by Llama's names and in its order of dimensions.
_FEATURES = tuple(feature for feature in Feature if feature not in (Feature.LORA, Feature.DRAFTING))
# Early checkpoints call LongRoPE "su".
_PHI3_ROPE_TYPES = ("default", "longrope", "su")


@dataclass(frozen=True, kw_only=True)
class Phi3AttentionImpl(StandardAttentionImpl):
    """Rotates all of each head or its first part, by plain RoPE or by LongRoPE's short factors.

    The kernels pair each dimension with the one half a head away. So queries and keys are both loaded in
    `dimension_order`, which leaves their products as they were, and the pairs that do not turn have a frequency of 0.
    """

    features = _FEATURES

    rotary_pairs: int
    # LongRoPE's factor on the dimensions that turn.
    rope_scale: float

    @classmethod
    def from_config(cls, mixer: Mixer, raw: dict[str, Any], hf_config: Any) -> Self:
        refuse_unsupported_mixer(mixer)
        _refuse_unsupported_phi3_rope(raw)
        rope = hf_config.rope_parameters
        rotary_dim = int(mixer.head_dim * rope["partial_rotary_factor"])
        if rotary_dim % 2 or not 0 < rotary_dim <= mixer.head_dim:
            raise UnsupportedAttentionError("partial_rotary_factor must give an even part of head_dim.")
        frequencies = inverse_frequencies(rotary_dim, rope)
        scale = 1.0
        if rope["rope_type"] == "longrope":
            frequencies, scale = ROPE_INIT_FUNCTIONS["longrope"](hf_config)
        unturned = (0.0,) * ((mixer.head_dim - rotary_dim) // 2)
        return cls(
            mixer=mixer,
            hidden_size=hf_config.hidden_size,
            rope_frequencies=(*frequencies.tolist(), *unturned),
            rotary_pairs=rotary_dim // 2,
            rope_scale=scale,
        )

    @property
    def kind(self) -> str:
        return "Phi-3's fused projections"

    def dimension_order(self) -> list[int]:
        """Returns the dimension in the checkpoint of each dimension of a query or a key."""
        pairs = self.rotary_pairs
        head_dim = self.mixer.head_dim
        middle = pairs + head_dim // 2
        return [*range(pairs), *range(2 * pairs, middle), *range(pairs, 2 * pairs), *range(middle, head_dim)]

    def rotation(self, device: torch.device) -> Callable[[Tensor], Rotation]:
        scales = torch.ones(len(self.rope_frequencies), dtype=torch.float32, device=device)
        scales[: self.rotary_pairs] = self.rope_scale
        return partial(scaled_rotation_at, self._frequencies(device), scales)


def _refuse_unsupported_phi3_rope(raw: dict[str, Any]) -> None:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope_type = rope.get("type", rope.get("rope_type", "default"))
    if rope_type not in _PHI3_ROPE_TYPES:
        raise UnsupportedAttentionError(f"the RoPE type {rope_type} is not supported in Phi-3, only longrope.")
    # vLLM applies this one, and transformers does not.
    if "short_mscale" in rope:
        raise UnsupportedAttentionError("LongRoPE's short_mscale is not supported.")


@dataclass(frozen=True, kw_only=True)
class Gpt2AttentionImpl(StandardAttentionImpl):
    """Has biases, and no RoPE."""

    features = _FEATURES

    @classmethod
    def from_config(cls, mixer: Mixer, raw: dict[str, Any], hf_config: Any) -> Self:
        refuse_unsupported_mixer(mixer)
        return cls(
            mixer=mixer,
            hidden_size=hf_config.hidden_size,
            rope_frequencies=(0.0,) * (mixer.head_dim // 2),
            qkv_bias=True,
            out_bias=True,
        )

    @property
    def kind(self) -> str:
        return "learned positions"


@dataclass(frozen=True, kw_only=True)
class AlibiAttentionImpl(Gpt2AttentionImpl):
    """Lowers each score in proportion to the distance between its tokens, as BLOOM does."""

    @property
    def kind(self) -> str:
        return "ALiBi"

    def wrong_kernels(
        self, ops: KernelBackend, like: Tensor, kv_dtype: torch.dtype, block_size: int, window: int
    ) -> list[str]:
        return []

    def _backend(self, ops: KernelBackend, window: int = 0) -> AttentionBackend:
        spec = AttentionSpec(self.num_heads, len(self.kv_heads), self.mixer.head_dim, window)
        first_head = self.tp_rank * self.num_heads
        return AlibiAttention(spec, alibi_slopes(self.mixer.num_heads)[first_head : first_head + self.num_heads])


@dataclass(frozen=True, kw_only=True)
class SmolLM3AttentionImpl(StandardAttentionImpl):
    """Has RoPE in only some layers."""

    def for_layer(self, index: int, hf_config: Any) -> Self:
        if len(hf_config.no_rope_layers) < hf_config.num_hidden_layers:
            raise UnsupportedAttentionError("no_rope_layers must have an entry for each layer.")
        # Despite its name, the list has 1 for a layer with RoPE.
        if hf_config.no_rope_layers[index]:
            return self
        return replace(self, rope_frequencies=(0.0,) * len(self.rope_frequencies))
