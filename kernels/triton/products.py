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
from triton.language.target_info import is_cuda

# Programs that run together take this many tiles of rows, so that both operands stay in the L2 cache.
_TILES_TOGETHER = tl.constexpr(8)
# A product on the tensor cores is at least 16 deep, and words of 4-bit weights make four of a tile.
_LEAST_INPUTS = 64


def pack(weight: Tensor) -> Tensor:
    """Of each 32 weights of 4 bits, a 16-bit word gets every eighth. One shift then gives a run of eight."""
    if weight.dtype != torch.int32:
        return weight
    both = weight.view(torch.uint8)
    runs = torch.stack([both & 15, both >> 4], dim=-1).view(len(weight), -1, 4, 8).transpose(2, 3)
    return (runs[..., ::2] | runs[..., 1::2] << 4).flatten(1).contiguous().view(torch.int32)


@triton.constexpr_function
def _assembly(shift: int, bits: int) -> str:
    return f"shr.b32 $0, $1, {shift}; lop3.b32 $0, $0, 0x000F000F, {bits * 0x10001}, 0xEA;"


@triton.jit
def _nibbles(words: tl.tensor, SHIFT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A GPU converts slowly, so they become the last digits of a float, two to an instruction."""
    if is_cuda() and dtype != tl.float32:
        # The power of two whose last digit is worth 1, and its bits.
        POWER: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024
        BITS: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
        raised = tl.inline_asm_elementwise(_assembly(SHIFT, BITS), "=r,r", [words], dtype.value, True, 2)
        steps = raised - tl.full([], POWER + 8, dtype)
    else:
        steps = (((words >> SHIFT) & 15).to(tl.float32) - 8.0).to(dtype)
    return steps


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
    PER_WORD: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """One program takes one tile of the output."""
    down, across = tl.cdiv(num_rows, TILE_ROWS), tl.cdiv(num_outputs, TILE_OUTPUTS)
    row_tile, output_tile = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, down, across, _TILES_TOGETHER
    )
    rows = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :]
    outputs = (output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    is_row, is_output = rows < num_rows, outputs < num_outputs
    words = tl.arange(0, TILE_INPUTS // PER_WORD)
    # The first input of each word.
    inputs = tl.max_contiguous(tl.multiple_of(words + words // 8 * 24, 8), 8) if PER_WORD == 4 else words
    x += rows.to(tl.int64) * INPUTS + inputs[:, None]
    codes += outputs.to(tl.int64) * (INPUTS // PER_WORD) + words[None, :]

    # The weights are the left operand, since from Hopper on only that one may come from registers.
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        is_stored, is_factor = is_output, is_row
        if INPUTS % TILE_INPUTS:
            is_word = first // PER_WORD + words < INPUTS // PER_WORD
            is_stored, is_factor = is_output & is_word[None, :], is_row & is_word[:, None]
        stored = tl.load(codes + first // PER_WORD, is_stored, other=0)
        if GROUP < INPUTS and GROUP % TILE_INPUTS:
            scale = tl.load(scales + (first + inputs[None, :]) // GROUP * scale_stride + outputs, is_stored, other=0.0)
        elif GROUP < INPUTS:
            scale = tl.load(scales + first // GROUP * scale_stride + outputs, is_output, other=0.0)
        for part in tl.static_range(PER_WORD):
            factors = tl.load(x + first + 8 * part, is_factor, other=0.0)
            if PER_WORD == 4:
                weights = _nibbles(stored, 4 * part, factors.dtype)
            elif stored.dtype == tl.int8:
                weights = stored.to(factors.dtype)
            else:
                weights = widened(stored, factors.dtype)
            if GROUP < INPUTS:
                weights *= scale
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
    num_stages: int


def _choose_tiling(rows: int, value_bytes: int) -> _Tiling:
    """Few rows wait for memory, so their tiles are narrow and deep."""
    if value_bytes > 2:
        return _Tiling(rows=16, outputs=32, inputs=64, num_warps=4, num_stages=3)
    if rows <= 16:
        return _Tiling(rows=16, outputs=64, inputs=128, num_warps=4, num_stages=4)
    if rows <= 128:
        return _Tiling(rows=64, outputs=64, inputs=128, num_warps=4, num_stages=4)
    return _Tiling(rows=128, outputs=128, inputs=64, num_warps=8, num_stages=3)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    codes, bias, outputs, scales = matrix
    if scales is None:
        return reference.linear(x, matrix)
    (rows, inputs), has_nibbles = x.shape, codes.dtype == torch.int32
    output, group, tiling = x.new_empty(rows, outputs), inputs // len(scales), _choose_tiling(rows, x.element_size())
    launch(
        quantized_linear_kernel,
        (triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.outputs),),
        *(output, x, codes.view(torch.int16) if has_nibbles else codes, scales, scales if bias is None else bias),
        *(rows, outputs, scales.stride(0)),
        INPUTS=inputs,
        GROUP=group,
        PER_WORD=4 if has_nibbles else 1,
        HAS_BIAS=bias is not None,
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs if group == inputs else max(_LEAST_INPUTS, math.gcd(tiling.inputs, group)),
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return output


def project(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    return out.copy_(linear(x, matrix))
