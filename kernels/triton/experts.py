"""The products of all experts in one launch. The host never learns how many rows each has.

A *group* is one expert's rows. Each group's output is cut into tiles, which are numbered through all groups in turn.
The host launches as many programs as there can be tiles, and those that are left over return at once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.launch import launch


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
    """Computes one tile of the output, within one group. It finds that group by counting their tiles."""
    output_tiles = tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    tile = tl.program_id(0) // output_tiles
    groups = tl.arange(0, PADDED_GROUPS)
    sizes = tl.load(starts + groups + 1, groups < GROUPS, other=0) - tl.load(starts + groups, groups < GROUPS, other=0)
    tiles = (sizes + TILE_ROWS - 1) // TILE_ROWS
    is_before = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_before.to(tl.int32))
    if group >= GROUPS:
        return
    first_row = tl.load(starts + group) + (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE_ROWS
    rows = (first_row + tl.arange(0, TILE_ROWS))[:, None]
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


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int


def _choose_tiling(rows_per_expert: float, value_bytes: int) -> _Tiling:
    """Returns the size of a tile. With few rows to an expert the product waits for memory, so its tiles are deep."""
    if value_bytes > 2:
        return _Tiling(rows=16, outputs=32, inputs=32)
    if rows_per_expert <= 16:
        return _Tiling(rows=16, outputs=64, inputs=128)
    return _Tiling(rows=64, outputs=128, inputs=64)


def grouped_linear(x: Tensor, matrices: Matrix, starts: Tensor) -> Tensor:
    rows, inputs = x.shape
    groups = len(matrices.weight)
    tiling = _choose_tiling(rows / groups, x.element_size())
    output = x.new_zeros(rows, matrices.outputs)
    # Each group that has rows may end in a tile that is not full.
    max_row_tiles = rows // tiling.rows + min(rows, groups)
    launch(
        grouped_linear_kernel,
        (max_row_tiles * triton.cdiv(matrices.outputs, tiling.outputs),),
        output,
        x,
        matrices.weight,
        starts.to(torch.int32),
        INPUTS=inputs,
        OUTPUTS=matrices.outputs,
        GROUPS=groups,
        PADDED_GROUPS=triton.next_power_of_2(groups),
        TILE_ROWS=tiling.rows,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=tiling.inputs,
        num_warps=4,
        num_stages=3,
    )
    return output
