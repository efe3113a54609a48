"""One tile of a product with quantised weights, for the kernels of dense layers and of experts.

A tile is `[outputs, rows]`. The weights are the left operand, since from Hopper on only that one may come from
registers. With 8-bit activations they go to the tensor cores as they are, and otherwise they are widened.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.fp8 import widen


class Tiling(NamedTuple):
    """The size of a tile, and how a program is launched on it."""

    rows: int
    outputs: int
    inputs: int
    num_warps: int = 4
    num_stages: int = 3


@triton.jit
def _widen_nibbles(nibbles: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts 4-bit codes to their values.

    A GPU converts integers at an eighth of its rate of arithmetic. So the code becomes the last digits of a float
    whose last digit is worth 1, and that float and the code's offset of 8 are subtracted.
    """
    if dtype == tl.bfloat16:
        values = (nibbles.to(tl.uint16) | 0x4300).to(dtype, bitcast=True) - 136.0
    elif dtype == tl.float16:
        values = (nibbles.to(tl.uint16) | 0x6400).to(dtype, bitcast=True) - 1032.0
    else:
        values = nibbles.to(dtype) - 8.0
    return values


@triton.jit
def multiply_tile(
    x: tl.tensor,
    is_row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    is_output: tl.tensor,
    scale_stride: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    INPUTS: tl.constexpr,
    CODES_PER_BYTE: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns the float32 sums over `DEPTH` inputs from `start`, with the weights' scales applied.

    `x` is `[1, rows]`, and points to each row's first input. `codes` and `scales` are `[outputs, 1]`, and point to
    each output's first. TILE_INPUTS must divide a `GROUP` and `DEPTH`, unless they are the whole row.
    """
    inputs = tl.arange(0, TILE_INPUTS)[:, None]
    columns = tl.arange(0, TILE_INPUTS // CODES_PER_BYTE)[None, :]
    dtype: tl.constexpr = x.dtype.element_ty
    sum_dtype: tl.constexpr = tl.int32 if dtype == tl.int8 else tl.float32
    sums = tl.zeros([codes.shape[0], x.shape[1]], sum_dtype)
    for offset in range(0, DEPTH, TILE_INPUTS):
        first_input = tl.multiple_of(start + offset, TILE_INPUTS)
        byte_offsets = first_input // CODES_PER_BYTE + columns
        x_mask = is_row
        code_mask = is_output
        if INPUTS % TILE_INPUTS:
            x_mask &= first_input + inputs < INPUTS
            code_mask &= byte_offsets < INPUTS // CODES_PER_BYTE
        x_tile = tl.load(x + first_input + inputs, x_mask, other=0.0)
        stored = tl.load(codes + byte_offsets, code_mask, other=0.0)
        if CODES_PER_BYTE == 2:
            weights = tl.interleave(_widen_nibbles(stored & 15, dtype), _widen_nibbles(stored >> 4, dtype))
        elif stored.dtype == tl.uint8:
            weights = widen(stored, dtype)
        else:
            weights = stored.to(dtype)
        if GROUP < INPUTS:
            weights *= tl.load(scales + first_input // GROUP * scale_stride, is_output, other=0.0)
        sums = tl.dot(weights, x_tile, sums, input_precision="ieee", out_dtype=sum_dtype)

    scaled = sums.to(tl.float32)
    if GROUP == INPUTS:
        scaled *= tl.load(scales, is_output, other=0.0).to(tl.float32)
    return scaled


def codes_for(x: Tensor, matrix: Matrix) -> Tensor:
    """Returns a view of a matrix's codes, in the type that `multiply_tile` takes with these activations."""
    if x.element_size() == 1:
        return matrix.weight.view(x.dtype)
    if matrix.weight.dtype == torch.int32:
        return matrix.weight.view(torch.uint8)
    return matrix.weight


def tile_constants(inputs: int, matrix: Matrix, tiling: Tiling) -> dict[str, int]:
    """Returns the constants of a launch that calls `multiply_tile`."""
    assert matrix.scales is not None
    group = inputs // matrix.scales.shape[-2]
    return {
        "INPUTS": inputs,
        "GROUP": group,
        "CODES_PER_BYTE": 2 if matrix.weight.dtype == torch.int32 else 1,
        "TILE_ROWS": tiling.rows,
        "TILE_OUTPUTS": tiling.outputs,
        "TILE_INPUTS": tiling.inputs if group == inputs else math.gcd(tiling.inputs, group),
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
    }
