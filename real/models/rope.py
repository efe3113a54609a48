"""Rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from testbed.kernels.interface import Rotation

ROPE_TYPES = ("default", "linear", "llama3")


def inverse_frequencies(head_dim: int, rope: Mapping[str, Any]) -> Tensor:
    """Returns radians per position for each pair of dimensions, given a config's `rope_parameters`."""
    # In float32, as the models were trained: at long positions the rounding is part of the function.
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope["rope_type"] == "linear":
        return frequencies / rope["factor"]
    if rope["rope_type"] == "llama3":
        # Pairs that turn often within the original context are kept, slow ones stretched, the rest blended.
        turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    return frequencies


def rotation_at(frequencies: Tensor, positions: Tensor) -> Rotation:
    """Returns the cosines and sines at these positions."""
    angles = positions[:, None] * frequencies
    return Rotation(angles.cos(), angles.sin())


def scaled_rotation_at(frequencies: Tensor, scales: Tensor, positions: Tensor) -> Rotation:
    """Returns a rotation that also multiplies each pair of dimensions by its scale."""
    cos, sin = rotation_at(frequencies, positions)
    return Rotation(cos * scales, sin * scales)
