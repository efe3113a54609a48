"""YaRN, which stretches RoPE beyond the context that a model was trained on (Peng et al., 2023)."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Yarn(NamedTuple):
    """What YaRN changes in attention."""

    # Radians per position, for each pair of dimensions.
    frequencies: Tensor
    # It multiplies the cosines and sines, and so only the dimensions that turn.
    rotation_gain: float
    # It multiplies whole attention scores. Only DeepSeek's form has it.
    score_gain: float


def apply_yarn(frequencies: Tensor, rope: Mapping[str, Any]) -> Yarn:
    """Stretches plain RoPE's frequencies as a config's `rope_parameters` say."""
    factor = rope["factor"]
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        """Returns the index, with a fraction, of the pair that turns so often within the original context."""
        return pairs * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * times), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, factor))

    # Fast pairs are kept, slow ones stretched, and those between blended.
    last_kept = pair_that_turns(rope.get("beta_fast") or 32)
    first_stretched = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        last_kept = math.floor(last_kept)
        first_stretched = math.ceil(first_stretched)
    last_kept = max(last_kept, 0)
    blended_pairs = min(first_stretched, 2 * pairs - 1) - last_kept
    stretched = ((torch.arange(pairs) - last_kept) / (blended_pairs or 1e-3)).clamp(0, 1)

    score_strength = rope.get("mscale_all_dim") or 0
    if rope.get("attention_factor") is not None:
        rotation_gain = rope["attention_factor"]
    elif rope.get("mscale") and score_strength:
        rotation_gain = gain(rope["mscale"]) / gain(score_strength)
    else:
        rotation_gain = gain(1)
    return Yarn(torch.lerp(frequencies, frequencies / factor, stretched), rotation_gain, gain(score_strength) ** 2)
