"""The products of all experts in one launch. The host never learns how many rows each has.

A *group* is one expert's rows. Each group's output is cut into tiles, which are numbered through all groups in turn.
The host launches as many programs as there can be tiles, and those that are left over return at once.
"""

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.launch import launch
from testbed.kernels.triton.quantized_tiles import Tiling, codes_for, multiply_tile, tile_constants

# Up to this mean, experts have small tiles.
FEW_ROWS_PER_EXPERT = 16


@triton.jit
def _find_tile(
    starts: tl.tensor, tile: tl.tensor, GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the group of a tile of rows, and how many of its rows come before the tile.

    It finds the group by counting their tiles. For a tile that is left over, that is `GROUPS` or more.
    """
    groups = tl.arange(0, PADDED_GROUPS)
    sizes = tl.load(starts + groups + 1, groups < GROUPS, other=0) - tl.load(starts + groups, groups < GROUPS, other=0)
    tiles = (sizes + TILE_ROWS - 1) // TILE_ROWS
    is_before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(is_before.to(tl.int32)), (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE_ROWS


@triton.jit
def grouped_linear_kernel(
    output: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes one tile of the output, within one group."""
    output_tiles = tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    group, rows_before = _find_tile(starts, tl.program_id(0) // output_tiles, GROUPS, PADDED_GROUPS, TILE_ROWS)
    if group >= GROUPS:
        return
    rows = (tl.load(starts + group) + rows_before + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (tl.program_id(0) % output_tiles * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    is_row = rows < tl.load(starts + group + 1)
    is_output = outputs < OUTPUTS
    x += rows.to(tl.int64) * INPUTS
    weights += (group.to(tl.int64) * OUTPUTS + outputs) * INPUTS

    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        inputs = first_input + tl.arange(0, TILE_INPUTS)
        x_tile = tl.load(x + inputs[None, :], is_row & (inputs < INPUTS)[None, :], other=0.0)
        weight_tile = tl.load(weights + inputs[:, None], is_output & (inputs < INPUTS)[:, None], other=0.0)
        sums = tl.dot(x_tile, weight_tile, sums, input_precision="ieee")
    tl.store(output + rows.to(tl.int64) * OUTPUTS + outputs, sums.to(output.dtype.element_ty), is_row & is_output)


@triton.jit
def quantized_grouped_kernel(
    output: tl.tensor,
    x: tl.tensor,
    row_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    SCALE_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    GROUP: tl.constexpr,
    CODES_PER_BYTE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes one tile of one expert's output, with quantised weights. `GROUP` inputs share a scale.

    `row_scales` are those of 8-bit activations, or None.
    """
    output_tiles = tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    expert, rows_before = _find_tile(starts, tl.program_id(0) // output_tiles, EXPERTS, PADDED_EXPERTS, TILE_ROWS)
    if expert >= EXPERTS:
        return
    rows = (tl.load(starts + expert) + rows_before + tl.arange(0, TILE_ROWS))[None, :]
    outputs = (tl.program_id(0) % output_tiles * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[:, None]
    is_row = rows < tl.load(starts + expert + 1)
    is_output = outputs < OUTPUTS
    x += rows.to(tl.int64) * INPUTS
    codes += (expert.to(tl.int64) * OUTPUTS + outputs) * (INPUTS // CODES_PER_BYTE)
    scales += expert.to(tl.int64) * (INPUTS // GROUP) * SCALE_STRIDE + outputs
    sums = multiply_tile(
        x, is_row, codes, scales, is_output, SCALE_STRIDE, 0, INPUTS, GROUP, INPUTS, CODES_PER_BYTE, TILE_INPUTS
    )
    if row_scales is not None:
        sums *= tl.load(row_scales + rows, is_row, other=0.0)
    tl.store(output + rows.to(tl.int64) * OUTPUTS + outputs, sums.to(output.dtype.element_ty), is_row & is_output)


def _choose_tiling(rows_per_expert: float, value_bytes: int) -> Tiling:
    """Returns the size of a tile. With few rows to an expert the product waits for memory, so its tiles are deep."""
    if value_bytes > 2:
        return Tiling(rows=16, outputs=32, inputs=32)
    if rows_per_expert <= FEW_ROWS_PER_EXPERT:
        return Tiling(rows=16, outputs=64, inputs=128)
    return Tiling(rows=64, outputs=128, inputs=128 // value_bytes)


def grouped_linear(x: Tensor, matrices: Matrix, starts: Tensor, row_scales: Tensor | None = None) -> Tensor:
    """Computes `KernelBackend.grouped_linear`. 8-bit `x` comes with its `row_scales`."""
    rows, inputs = x.shape
    groups = len(matrices.weight)
    tiling = _choose_tiling(rows / groups, x.element_size())
    # Each group that has rows may end in a tile that is not full.
    max_row_tiles = rows // tiling.rows + min(rows, groups)
    grid = (max_row_tiles * triton.cdiv(matrices.outputs, tiling.outputs),)
    starts = starts.to(torch.int32)
    if matrices.scales is not None:
        output = matrices.scales.new_zeros(rows, matrices.outputs)
        launch(
            quantized_grouped_kernel,
            grid,
            output,
            x,
            row_scales,
            codes_for(x, matrices),
            matrices.scales,
            starts,
            SCALE_STRIDE=matrices.scales.shape[-1],
            OUTPUTS=matrices.outputs,
            EXPERTS=groups,
            PADDED_EXPERTS=triton.next_power_of_2(groups),
            **tile_constants(inputs, matrices, tiling),
        )
        return output
    output = x.new_zeros(rows, matrices.outputs)
    launch(
        grouped_linear_kernel,
        grid,
        output,
        x,
        matrices.weight,
        starts,
        INPUTS=inputs,
        OUTPUTS=matrices.outputs,
        GROUPS=groups,
        PADDED_GROUPS=triton.next_power_of_2(groups),
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return output
