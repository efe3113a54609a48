"""Products with quantised weights, which are widened in registers on their way to the tensor cores."""

import math
from typing import NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels import reference
from testbed.kernels.interface import Matrix
from testbed.kernels.triton import few_rows
from testbed.kernels.triton.codes import LEAST_INPUTS, as_words, first_inputs, steps_of
from testbed.kernels.triton.launch import HOPPER, admit_next, architecture, await_earlier, launch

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
    PER_WORD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One program takes one tile of the output."""
    admit_next(ARCH)
    await_earlier(ARCH)
    down, across = tl.cdiv(num_rows, TILE_ROWS), tl.cdiv(num_outputs, TILE_OUTPUTS)
    row_tile, output_tile = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, down, across, _TILES_TOGETHER
    )
    rows = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :]
    outputs = (output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    is_row, is_output = rows < num_rows, outputs < num_outputs
    words = tl.arange(0, TILE_INPUTS // PER_WORD)
    inputs = first_inputs(words, PER_WORD)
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
            weights = steps_of(stored, part, factors.dtype, ARCH)
            if GROUP < INPUTS:
                weights *= scale
            sums = tl.dot(weights, factors, sums, input_precision="ieee")

    if GROUP == INPUTS:
        sums *= tl.load(scales + outputs, is_output, other=0.0).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + outputs, is_output, other=0.0).to(tl.float32)
    tl.store(output + rows.to(tl.int64) * num_outputs + outputs, sums.to(output.dtype.element_ty), is_row & is_output)


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    num_warps: int
    num_stages: int


def _choose_tiling(rows: int, value_bytes: int) -> _Tiling:
    if value_bytes > 2:
        return _Tiling(rows=16, outputs=32, inputs=64, num_warps=4, num_stages=3)
    if rows <= 128:
        return _Tiling(rows=64, outputs=64, inputs=128, num_warps=4, num_stages=4)
    return _Tiling(rows=128, outputs=128, inputs=64, num_warps=8, num_stages=3)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    codes, bias, outputs, scales = matrix
    if (scales is not None or architecture(x.device) == HOPPER.value) and few_rows.takes(x, matrix):
        return few_rows.linear(x, matrix)
    if scales is None:
        return reference.linear(x, matrix)
    (rows, inputs), (words, per_word) = x.shape, as_words(codes)
    output, group, tiling = x.new_empty(rows, outputs), inputs // len(scales), _choose_tiling(rows, x.element_size())
    launch(
        quantized_linear_kernel,
        (triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.outputs),),
        *(output, x, words, scales, bias, rows, outputs, scales.stride(0)),
        INPUTS=inputs,
        GROUP=group,
        PER_WORD=per_word,
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs if group == inputs else max(LEAST_INPUTS, math.gcd(tiling.inputs, group)),
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return output


def project(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    return out.copy_(linear(x, matrix))
