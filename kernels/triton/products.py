"""Products with quantised weights, which are widened in registers on their way to the tensor cores."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels import reference
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.fp8 import widened
from testbed.kernels.triton.launch import launch

# Programs that run together take this many tiles of rows, so that both operands stay in the L2 cache.
_TILES_TOGETHER = tl.constexpr(8)


@triton.jit(do_not_specialize=["num_rows"])
def quantized_linear_kernel(
    output: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    scale_stride: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PER_BYTE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """One program takes one tile of the output. A tile of inputs lies within one group."""
    down, across = tl.cdiv(num_rows, TILE_ROWS), tl.cdiv(num_outputs, TILE_OUTPUTS)
    row_tile, output_tile = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, down, across, _TILES_TOGETHER
    )
    rows = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :]
    outputs = (output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    is_row, is_output = rows < num_rows, outputs < num_outputs
    inputs, columns = tl.arange(0, TILE_INPUTS)[:, None], tl.arange(0, TILE_INPUTS // PER_BYTE)[None, :]
    x += rows.to(tl.int64) * INPUTS
    codes += outputs.to(tl.int64) * (INPUTS // PER_BYTE)

    # The weights are the left operand, since from Hopper on only that one may come from registers.
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        factors = tl.load(x + first + inputs, is_row & (first + inputs < INPUTS), other=0.0)
        at = first // PER_BYTE + columns
        stored = tl.load(codes + at, is_output & (at < INPUTS // PER_BYTE), other=0)
        if PER_BYTE == 2:
            weights = (tl.interleave(stored & 15, stored >> 4).to(tl.float32) - 8.0).to(factors.dtype)
        elif stored.dtype == tl.int8:
            weights = stored.to(factors.dtype)
        else:
            weights = widened(stored, factors.dtype)
        if GROUP < INPUTS:
            weights *= tl.load(scales + first // GROUP * scale_stride + outputs, is_output, other=0.0)
        sums = tl.dot(weights, factors, sums, input_precision="ieee")

    if GROUP == INPUTS:
        sums *= tl.load(scales + outputs, is_output, other=0.0).to(tl.float32)
    if HAS_BIAS:
        sums += tl.load(bias + outputs, is_output, other=0.0).to(tl.float32)
    tl.store(output + rows.to(tl.int64) * num_outputs + outputs, sums.to(output.dtype.element_ty), is_row & is_output)


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    num_warps: int


def _choose_tiling(rows: int, value_bytes: int) -> _Tiling:
    """Few rows wait for memory, so their tiles are narrow enough to give every multiprocessor one, and deep."""
    if value_bytes > 2:
        return _Tiling(rows=16, outputs=32, inputs=32, num_warps=4)
    if rows <= 16:
        return _Tiling(rows=16, outputs=32, inputs=256, num_warps=4)
    if rows <= 128:
        return _Tiling(rows=32, outputs=64, inputs=128, num_warps=4)
    return _Tiling(rows=128, outputs=128, inputs=64, num_warps=8)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    codes, bias, outputs, scales = matrix
    if scales is None:
        return reference.linear(x, matrix)
    (rows, inputs), has_nibbles = x.shape, codes.dtype == torch.int32
    output, group, tiling = x.new_empty(rows, outputs), inputs // len(scales), _choose_tiling(rows, x.element_size())
    launch(
        quantized_linear_kernel,
        (triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.outputs),),
        *(output, x, codes.view(torch.uint8) if has_nibbles else codes, scales, scales if bias is None else bias),
        *(rows, outputs, scales.stride(0)),
        INPUTS=inputs,
        GROUP=group,
        PER_BYTE=1 + has_nibbles,
        HAS_BIAS=bias is not None,
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs if group == inputs else math.gcd(tiling.inputs, group),
        num_warps=tiling.num_warps,
        num_stages=3,
    )
    return output


def project(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    return out.copy_(linear(x, matrix))
