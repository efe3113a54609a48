"""Which class runs each kind of mixer."""

from dataclasses import replace
from typing import Any

from testbed.models.mixers.base import Mixer
from testbed.models.mixers.latent import LatentAttention
from testbed.models.mixers.standard import StandardAttention
from testbed.real.models.attention.base import AttentionImpl, UnsupportedAttentionError
from testbed.real.models.attention.latent import LatentAttentionImpl
from testbed.real.models.attention.standard import StandardAttentionImpl
from testbed.real.models.attention.variants import (
    AlibiAttentionImpl,
    Gpt2AttentionImpl,
    Phi3AttentionImpl,
    SmolLM3AttentionImpl,
)

# By the mixer's exact type, since a subclass computes something else.
ATTENTION_IMPLS: dict[type[Mixer], type[AttentionImpl]] = {
    StandardAttention: StandardAttentionImpl,
    LatentAttention: LatentAttentionImpl,
}
# What runs standard attention in the families where it differs from Llama's.
_STANDARD_VARIANTS: dict[str, type[AttentionImpl]] = {
    "bloom": AlibiAttentionImpl,
    "gpt2": Gpt2AttentionImpl,
    "phi3": Phi3AttentionImpl,
    "smollm3": SmolLM3AttentionImpl,
}


def create_attention(mixer: Mixer | None, raw: dict[str, Any], hf_config: Any) -> AttentionImpl:
    """Returns what runs a layer with this mixer. Raises `UnsupportedAttentionError`."""
    if mixer is None:
        raise UnsupportedAttentionError("layers without attention are not supported.")
    if type(mixer) not in ATTENTION_IMPLS:
        raise UnsupportedAttentionError(f"layers with {type(mixer).__name__} are not supported.")
    if mixer.window and isinstance(mixer, LatentAttention):
        raise UnsupportedAttentionError("latent attention with a sliding_window is not supported.")
    impl = ATTENTION_IMPLS[type(mixer)]
    if impl is StandardAttentionImpl:
        impl = _STANDARD_VARIANTS.get(hf_config.model_type, impl)
    return impl.from_config(replace(mixer, window=0), raw, hf_config)
