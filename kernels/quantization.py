"""Narrow formats for weights, activations and the KV cache, in plain torch.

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
# Unless a row is one group, the size of its groups is a multiple of this.
MIN_GROUP = 32
# The largest value of each 8-bit format.
MAX_CODES = {torch.int8: 127.0, torch.uint8: torch.finfo(torch.float8_e4m3fn).max}
# A token's activations are scaled as if they reached at least this, so that a row of zeros divides nothing by zero.
MIN_ACTIVATION_PEAK = 2.0**-64

# Tried in this order, for the first that divides a row.
_INT4_GROUPS = (128, 64, MIN_GROUP)
# Where a group's largest weight may land, on the side of zero that has eight steps. Past -8 it is clipped.
_INT4_PEAK_CODES = (-7.0, -7.5, -8.0, -8.5, -9.0)
# A CPU reads the scales of this many outputs at once.
_SCALES_AT_ONCE = 32


class Quantized(NamedTuple):
    """A quantised matrix. A weight is its code times the scale of its group: a run of inputs to one output."""

    codes: Tensor
    """`[outputs, inputs]` in one of WEIGHT_DTYPES, with an eighth of the columns for 4 bits."""
    scales: Tensor
    """`[outputs, groups]`, in the model's type."""


def quantize(weight: Tensor, name: str, group: int | None = None) -> Quantized:
    """Rounds each weight to the nearest code of a format in `WEIGHT_DTYPES`.

    By default 8 bits have a scale for each output, and 4 bits one for up to 128 inputs. Raises `InputError` if the
    groups do not divide a row.
    """
    inputs = weight.shape[1]
    if group is None:
        group = _default_group(name, inputs)
    if inputs % group or (name == "w4a16" and inputs % MIN_GROUP):
        raise InputError(
            f"--quantization {name} needs widths that are multiples of {max(group, MIN_GROUP)}, "
            f"and this model has one of {inputs}."
        )
    groups = weight.float().unflatten(1, (-1, group))
    if name == "w4a16":
        scales = _best_int4_scales(groups, weight.dtype)
        return Quantized(pack_int4(_round_to_int4(groups, scales).flatten(1)), scales[..., 0])

    max_code = MAX_CODES[WEIGHT_DTYPES[name]]
    scales = _scales(groups.abs().amax(2, keepdim=True), max_code, weight.dtype)
    return Quantized(_round_to_bytes((groups / scales).flatten(1), WEIGHT_DTYPES[name]), scales[..., 0])


def quantize_activations(x: Tensor, dtype: torch.dtype) -> Quantized:
    """Quantises each row by its own largest value, to the 8-bit format that `dtype` holds. Scales are float32."""
    wide = x.float()
    peaks = wide.abs().amax(1, keepdim=True).clamp_(min=MIN_ACTIVATION_PEAK)
    max_codes = torch.full_like(peaks, MAX_CODES[dtype])
    return Quantized(_round_to_bytes(wide * (max_codes / peaks), dtype), peaks / max_codes)


def round_activations(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values that `quantize_activations` leaves of `x`. A product of these is the reference for W8A8."""
    codes, scales = quantize_activations(x, dtype)
    return (_code_values(codes) * scales).to(x.dtype)


def pack_int4(values: Tensor) -> Tensor:
    """Packs whole numbers from -8 to 7 into int32, eight to a word."""
    nibbles = (values + 8).to(torch.uint8)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)


def concatenate(parts: Sequence[Quantized]) -> tuple[Tensor, Tensor]:
    """Lays matrices' outputs end to end. Returns the codes that `pack` takes, and the `scales` of a `Matrix`."""
    codes = torch.cat([part.codes for part in parts])
    scales = torch.cat([part.scales for part in parts])
    return codes, functional.pad(scales.T, (0, -len(codes) % _SCALES_AT_ONCE)).contiguous()


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns the float32 weights of what `concatenate` gave."""
    groups = _code_values(codes).unflatten(1, (len(scales), -1))
    return groups.mul_(scales.T[: len(codes), :, None]).flatten(1)


def to_cache(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns values as a cache of `dtype` holds them. FP8 has no scale, and what is too large becomes its largest."""
    if dtype not in CACHE_FLOATS:
        return values.to(dtype)
    max_value = torch.finfo(CACHE_FLOATS[dtype]).max
    return values.float().clamp(-max_value, max_value).to(CACHE_FLOATS[dtype]).view(dtype)


def from_cache(stored: Tensor) -> Tensor:
    """Returns what a cache holds, in float32."""
    return stored.view(CACHE_FLOATS.get(stored.dtype, stored.dtype)).float()


def _round_to_bytes(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the nearest codes of the 8-bit format that `dtype` holds."""
    if dtype == torch.int8:
        return scaled.clamp(-MAX_CODES[dtype], MAX_CODES[dtype]).round_().to(dtype)
    return to_cache(scaled, dtype)


def _code_values(codes: Tensor) -> Tensor:
    """Returns the float32 value of each code, before its scale."""
    if codes.dtype == torch.int32:
        both = codes.view(torch.uint8)
        return torch.stack([both & 15, both >> 4], dim=-1).flatten(1).float().sub_(8)
    if codes.dtype == torch.int8:
        return codes.float()
    return from_cache(codes)


def _default_group(name: str, inputs: int) -> int:
    if name != "w4a16":
        return inputs
    return next((size for size in _INT4_GROUPS if inputs % size == 0), MIN_GROUP)


def _scales(peaks: Tensor, code: float, dtype: torch.dtype) -> Tensor:
    """Returns the scales that map each group's peak to `code`."""
    # CUDA divides by a plain number through its reciprocal, and that last bit would decide ties unlike a CPU.
    scales = (peaks / peaks.new_full((1,), code)).to(dtype)
    return scales.masked_fill_(scales == 0, 1)


def _round_to_int4(groups: Tensor, scales: Tensor) -> Tensor:
    return (groups / scales).round_().clamp_(-8, 7)


def _int4_error(groups: Tensor, scales: Tensor) -> Tensor:
    restored = _round_to_int4(groups, scales).mul_(scales)
    return restored.sub_(groups).norm(dim=2, keepdim=True)


def _best_int4_scales(groups: Tensor, dtype: torch.dtype) -> Tensor:
    """Tries a few scales for each group, and returns the one with the least squared error."""
    low = groups.amin(2, keepdim=True)
    high = groups.amax(2, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    candidates = [_scales(peaks, code, dtype) for code in _INT4_PEAK_CODES]
    errors = [_int4_error(groups, scales) for scales in candidates]
    best = torch.cat(errors, dim=2).argmin(2, keepdim=True)
    return torch.cat(candidates, dim=2).gather(2, best)
