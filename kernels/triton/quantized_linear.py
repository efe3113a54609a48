"""Products with quantised weights, which are widened in registers on their way to the tensor cores."""

import math

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels import reference
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.fp8 import widen
from testbed.kernels.triton.launch import launch
from testbed.kernels.triton.quantized_tiles import Tiling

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
    CODES_PER_BYTE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes one tile of the output, TILE_INPUTS inputs at a time. Those lie within one `GROUP`, and share a scale.

    If a whole row of weights is one group, it is scaled once at the end.
    """
    row_tiles = tl.cdiv(num_rows, TILE_ROWS)
    output_tiles = tl.cdiv(num_outputs, TILE_OUTPUTS)
    row_tile, output_tile = tl.swizzle2d(
        tl.program_id(0) // output_tiles, tl.program_id(0) % output_tiles, row_tiles, output_tiles, _TILES_TOGETHER
    )
    rows = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :]
    outputs = (output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    is_row = rows < num_rows
    is_output = outputs < num_outputs
    inputs = tl.arange(0, TILE_INPUTS)[:, None]
    columns = tl.arange(0, TILE_INPUTS // CODES_PER_BYTE)[None, :]
    x += rows.to(tl.int64) * INPUTS
    codes += outputs.to(tl.int64) * (INPUTS // CODES_PER_BYTE)

    # The weights are the left operand, since from Hopper on only that one may come from registers.
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        x_tile = tl.load(x + first_input + inputs, is_row & (first_input + inputs < INPUTS), other=0.0)
        byte_offsets = first_input // CODES_PER_BYTE + columns
        stored = tl.load(codes + byte_offsets, is_output & (byte_offsets < INPUTS // CODES_PER_BYTE), other=0)
        if CODES_PER_BYTE == 2:
            weights = (tl.interleave(stored & 15, stored >> 4).to(tl.float32) - 8.0).to(x_tile.dtype)
        elif stored.dtype == tl.int8:
            weights = stored.to(x_tile.dtype)
        else:
            weights = widen(stored, x_tile.dtype)
        if GROUP < INPUTS:
            weights *= tl.load(scales + first_input // GROUP * scale_stride + outputs, is_output, other=0.0)
        sums = tl.dot(weights, x_tile, sums, input_precision="ieee")

    if GROUP == INPUTS:
        sums *= tl.load(scales + outputs, is_output, other=0.0).to(tl.float32)
    if HAS_BIAS:
        sums += tl.load(bias + outputs, is_output, other=0.0).to(tl.float32)
    tl.store(output + rows.to(tl.int64) * num_outputs + outputs, sums.to(output.dtype.element_ty), is_row & is_output)


def _choose_tiling(rows: int, value_bytes: int) -> Tiling:
    """Returns the size of a tile.

    Few rows wait for memory, so their tiles are deep, and narrow enough to give every multiprocessor one.
    """
    if value_bytes > 2:
        return Tiling(rows=16, outputs=32, inputs=32, num_warps=4)
    if rows <= 16:
        return Tiling(rows=16, outputs=32, inputs=256, num_warps=4)
    if rows <= 128:
        return Tiling(rows=32, outputs=64, inputs=128, num_warps=4)
    return Tiling(rows=128, outputs=128, inputs=64, num_warps=8)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    codes, bias, outputs, scales = matrix
    if scales is None:
        return reference.linear(x, matrix)
    rows, inputs = x.shape
    output = x.new_empty(rows, outputs)
    group = inputs // len(scales)
    tiling = _choose_tiling(rows, x.element_size())
    tile_inputs = tiling.inputs
    if group != inputs:
        tile_inputs = math.gcd(tile_inputs, group)
    codes_per_byte = 1
    if codes.dtype == torch.int32:
        codes = codes.view(torch.uint8)
        codes_per_byte = 2
    # Without a bias, the kernel gets a pointer that it never reads.
    bias_pointer = scales if bias is None else bias
    launch(
        quantized_linear_kernel,
        (triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.outputs),),
        output,
        x,
        codes,
        scales,
        bias_pointer,
        rows,
        outputs,
        scales.stride(0),
        INPUTS=inputs,
        GROUP=group,
        CODES_PER_BYTE=codes_per_byte,
        HAS_BIAS=bias is not None,
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tile_inputs,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return output


def project(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    return out.copy_(linear(x, matrix))
