"""A product with quantised weights whose inputs may be split among programs (split-K).

With few rows, a matrix has too few tiles to keep the memory busy. Each split then writes its partial sums, and a
second kernel adds them in order, so the result does not depend on which program ends first.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.launch import launch
from testbed.kernels.triton.quantized_tiles import Tiling, codes_for, multiply_tile, tile_constants

# Programs that run together take this many tiles of rows, so that both operands stay in the L2 cache.
_TILES_TOGETHER = tl.constexpr(8)
_MAX_SPLITS = 8
# A shallower split would end before its pipeline of loads had filled.
_MIN_TILES_PER_SPLIT = 4
_FINISH_COLUMNS = 1024


@triton.jit(do_not_specialize=["num_rows"])
def split_linear_kernel(
    output: tl.tensor,
    x: tl.tensor,
    row_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    scale_stride: tl.tensor,
    SPLITS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    CODES_PER_BYTE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes one tile of one split, into `[SPLITS, rows, outputs]`. `row_scales` and `bias` may be None."""
    row_tiles = tl.cdiv(num_rows, TILE_ROWS)
    output_tiles = tl.cdiv(num_outputs, TILE_OUTPUTS)
    tile = tl.program_id(0)
    split = tl.program_id(1)
    row_tile, output_tile = tl.swizzle2d(
        tile // output_tiles, tile % output_tiles, row_tiles, output_tiles, _TILES_TOGETHER
    )
    rows = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS))[None, :]
    outputs = (output_tile * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    is_row = rows < num_rows
    is_output = outputs < num_outputs
    x += rows.to(tl.int64) * INPUTS
    codes += outputs.to(tl.int64) * (INPUTS // CODES_PER_BYTE)
    scales += outputs
    DEPTH: tl.constexpr = INPUTS // SPLITS
    start = split * DEPTH
    sums = multiply_tile(
        x, is_row, codes, scales, is_output, scale_stride, start, DEPTH, GROUP, INPUTS, CODES_PER_BYTE, TILE_INPUTS
    )
    if row_scales is not None:
        sums *= tl.load(row_scales + rows, is_row, other=0.0)
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + outputs, is_output, other=0.0).to(tl.float32), 0.0)
    output += (split * num_rows + rows).to(tl.int64) * num_outputs + outputs
    tl.store(output, sums.to(output.dtype.element_ty), is_row & is_output)


@triton.jit
def add_splits_kernel(
    output: tl.tensor, partials: tl.tensor, num_outputs: tl.tensor, SPLITS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Adds the partial sums of so many `COLUMNS` of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns < num_outputs
    sums = tl.zeros([COLUMNS], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partials + (split * tl.num_programs(0) + row) * num_outputs + columns, mask, other=0.0)
    tl.store(output + row * num_outputs + columns, sums.to(output.dtype.element_ty), mask)


def split_linear(
    x: Tensor, matrix: Matrix, row_scales: Tensor | None = None, *, tiling: Tiling, programs: int
) -> Tensor:
    """Computes `linear`, split until a tile of rows has so many `programs`. 8-bit `x` comes with its `row_scales`.

    The number of rows decides no constant, so a new one compiles nothing.
    """
    assert matrix.scales is not None
    rows, inputs = x.shape
    outputs = matrix.outputs
    constants = tile_constants(inputs, matrix, tiling)
    output_tiles = triton.cdiv(outputs, tiling.outputs)
    splits = _count_splits(inputs, constants["TILE_INPUTS"], wanted=triton.cdiv(programs, output_tiles))
    output = matrix.scales.new_empty(rows, outputs)
    partials = output
    if splits > 1:
        partials = output.new_empty(splits, rows, outputs, dtype=torch.float32)
    launch(
        split_linear_kernel,
        (triton.cdiv(rows, tiling.rows) * output_tiles, splits),
        partials,
        x,
        row_scales,
        codes_for(x, matrix),
        matrix.scales,
        matrix.bias,
        rows,
        outputs,
        matrix.scales.stride(0),
        SPLITS=splits,
        **constants,
    )
    if splits > 1:
        grid = (rows, triton.cdiv(outputs, _FINISH_COLUMNS))
        launch(add_splits_kernel, grid, output, partials, outputs, SPLITS=splits, COLUMNS=_FINISH_COLUMNS)
    return output


def _count_splits(inputs: int, tile_inputs: int, wanted: int) -> int:
    """Returns the most splits, up to those `wanted`, that all have the same number of whole tiles."""
    most = min(wanted, _MAX_SPLITS, inputs // (tile_inputs * _MIN_TILES_PER_SPLIT))
    return next((splits for splits in range(most, 1, -1) if inputs % (splits * tile_inputs) == 0), 1)
