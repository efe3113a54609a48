"""The products of all experts in one launch. The host never learns how many rows each has."""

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
    """One program takes one tile of the output, within one group. It finds that group by counting their tiles."""
    across = tl.cdiv(OUTPUTS, TILE_OUTPUTS)
    tile, groups = tl.program_id(0) // across, tl.arange(0, PADDED_GROUPS)
    sizes = tl.load(starts + groups + 1, groups < GROUPS, other=0) - tl.load(starts + groups, groups < GROUPS, other=0)
    tiles = (sizes + TILE_ROWS - 1) // TILE_ROWS
    is_before = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_before.to(tl.int32))
    if group >= GROUPS:
        return
    first_row = tl.load(starts + group) + (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE_ROWS
    rows = (first_row + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (tl.program_id(0) % across * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    is_row, is_output = rows < tl.load(starts + group + 1), outputs < OUTPUTS
    x += rows.to(tl.int64) * INPUTS
    weights += (group.to(tl.int64) * OUTPUTS + outputs) * INPUTS

    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        inputs = first + tl.arange(0, TILE_INPUTS)
        left = tl.load(x + inputs[None, :], is_row & (inputs < INPUTS)[None, :], other=0.0)
        right = tl.load(weights + inputs[:, None], is_output & (inputs < INPUTS)[:, None], other=0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(output + rows.to(tl.int64) * OUTPUTS + outputs, sums.to(output.dtype.element_ty), is_row & is_output)


def _choose_tiling(rows_each: float, value_bytes: int) -> tuple[int, int, int]:
    """Rows, outputs and inputs. With few rows to an expert the product waits for memory, so its tiles are deep."""
    if value_bytes > 2:
        return 16, 32, 32
    return (16, 64, 128) if rows_each <= 16 else (64, 128, 64)


def grouped_linear(x: Tensor, matrices: Matrix, starts: Tensor) -> Tensor:
    (rows, inputs), groups = x.shape, len(matrices.weight)
    tile_rows, tile_outputs, tile_inputs = _choose_tiling(rows / groups, x.element_size())
    output = x.new_zeros(rows, matrices.outputs)
    # Each group that has rows may end in a tile that is not full.
    most_tiles = rows // tile_rows + min(rows, groups)
    launch(
        grouped_linear_kernel,
        (most_tiles * triton.cdiv(matrices.outputs, tile_outputs),),
        *(output, x, matrices.weight, starts.to(torch.int32)),
        INPUTS=inputs,
        OUTPUTS=matrices.outputs,
        GROUPS=groups,
        PADDED_GROUPS=triton.next_power_of_2(groups),
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tile_inputs,
        num_warps=4,
        num_stages=3,
    )
    return output
