"""Narrow formats for weights and for the KV cache, in plain torch.

All are held in integer tensors, whose type tells the format. torch lacks some operations on its FP8 types, and
Triton has no E4M3 before Ada.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from testbed.errors import InputError

# FP8 weights are E4M3. An int32 holds eight weights, the first in its lowest bits, each with 8 added.
WEIGHT_DTYPES = {"int8": torch.int8, "fp8": torch.uint8, "w4a16": torch.int32}
WEIGHT_FORMATS = {dtype: name for name, dtype in WEIGHT_DTYPES.items()}
CACHE_DTYPES = {"fp8": torch.uint8, "fp8_e4m3": torch.uint8, "fp8_e5m2": torch.int8}
CACHE_FLOATS = {torch.uint8: torch.float8_e4m3fn, torch.int8: torch.float8_e5m2}
# Unless a row is one group, its groups are multiples of this.
MIN_GROUP = 32

_USUAL_GROUPS = (128, 64, MIN_GROUP)
# Where a group's largest weight may land, on the side of zero that has eight steps. Past -8 it is clipped.
_PEAK_CODES = (-7.0, -7.5, -8.0, -8.5, -9.0)
# A CPU reads the scales of this many outputs at once.
_SCALES_AT_ONCE = 32


class Quantized(NamedTuple):
    """A weight is its code times the scale of its group: a run of inputs to one output."""

    codes: Tensor
    """`[outputs, inputs]` in one of WEIGHT_DTYPES, with an eighth of the columns for 4 bits."""
    scales: Tensor
    """`[outputs, groups]`, in the model's type."""


def quantize(weight: Tensor, name: str, group: int | None = None) -> Quantized:
    """Rounds to the nearest code. By default 8 bits have a scale for each output, and 4 for up to 128 inputs.

    Raises `InputError`.
    """
    inputs = weight.shape[1]
    if group is None:
        sizes = _USUAL_GROUPS if name == "w4a16" else (inputs,)
        group = next((size for size in sizes if inputs % size == 0), MIN_GROUP)
    if inputs % group or (name == "w4a16" and inputs % MIN_GROUP):
        raise InputError(
            f"--quantization {name} needs widths that are multiples of {max(group, MIN_GROUP)}, "
            f"and this model has one of {inputs}."
        )
    groups = weight.float().unflatten(1, (-1, group))
    if name == "w4a16":
        scales = _best_scales(groups, weight.dtype)
        return Quantized(pack_int4(_nibbles(groups, scales).flatten(1)), scales[..., 0])
    most = 127 if name == "int8" else torch.finfo(torch.float8_e4m3fn).max
    scales = _scales(groups.abs().amax(2, keepdim=True), most, weight.dtype)
    steps = (groups / scales).clamp_(-most, most).flatten(1)
    return Quantized(steps.round_().to(torch.int8) if name == "int8" else to_cache(steps, torch.uint8), scales[..., 0])


def pack_int4(steps: Tensor) -> Tensor:
    """The codes of whole numbers from -8 to 7."""
    nibbles = (steps + 8).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)


def _scales(peaks: Tensor, code: float, dtype: torch.dtype) -> Tensor:
    """CUDA divides by a plain number through its reciprocal, and that last bit would decide ties unlike a CPU."""
    scales = (peaks / peaks.new_full((1,), code)).to(dtype)
    return scales.masked_fill_(scales == 0, 1)


def _nibbles(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).round_().clamp_(-8, 7)


def _best_scales(groups: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a few for each group, that with the least squared error."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    candidates = [_scales(peaks, code, dtype) for code in _PEAK_CODES]
    errors = [_nibbles(groups, own).mul_(own).sub_(groups).norm(dim=2, keepdim=True) for own in candidates]
    return torch.cat(candidates, dim=2).gather(2, torch.cat(errors, dim=2).argmin(2, keepdim=True))


def concatenate(parts: Sequence[Quantized]) -> tuple[Tensor, Tensor]:
    """Their outputs end to end: the codes that `pack` takes, and the `scales` of a `Matrix`."""
    codes, scales = (torch.cat(own) for own in zip(*parts, strict=True))
    return codes, functional.pad(scales.T, (0, -len(codes) % _SCALES_AT_ONCE)).contiguous()


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 weights of what `concatenate` gave."""
    if codes.dtype == torch.int32:
        both = codes.view(torch.uint8)
        steps = torch.stack([both & 15, both >> 4], dim=-1).flatten(1).float() - 8
    else:
        steps = codes.float() if codes.dtype == torch.int8 else from_cache(codes)
    return (steps.unflatten(1, (len(scales), -1)) * scales.T[: len(codes), :, None]).flatten(1)


def to_cache(values: Tensor, dtype: torch.dtype) -> Tensor:
    """As a cache of `dtype` holds them. FP8 has no scale, and what is too large for it becomes its largest."""
    if dtype not in CACHE_FLOATS:
        return values.to(dtype)
    most = torch.finfo(CACHE_FLOATS[dtype]).max
    return values.float().clamp(-most, most).to(CACHE_FLOATS[dtype]).view(dtype)


def from_cache(stored: Tensor) -> Tensor:
    """In float32."""
    return stored.view(CACHE_FLOATS.get(stored.dtype, stored.dtype)).float()
