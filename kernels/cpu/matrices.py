"""Matrix products over packed weights. One row runs at the speed of memory, and many at that of the multipliers.

The weights are cut into *panels* of outputs, and the input into *tiles* of rows (see `tiles.py`). Tiles are grouped
into *blocks* that fit a core's cache. One block against one panel is a *job*, and each thread takes a run of jobs.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from testbed.errors import InputError
from testbed.kernels import reference
from testbed.kernels.cpu import codes, simd
from testbed.kernels.cpu.compiling import as_array, helper, kernel
from testbed.kernels.cpu.emit import FEATURES, LANES, Intrinsic
from testbed.kernels.cpu.threads import match_torch_threads
from testbed.kernels.cpu.tiles import FEW_ROWS, MAX_PANELS, MAX_ROWS, TRANSPOSES_TILES, is_paired_for, multiply_tile
from testbed.kernels.cpu.transposing import SQUARE_SIZE, transpose
from testbed.kernels.interface import Matrix

# This much of the input stays in a core's own cache while all panels pass by.
_BLOCK_BYTES = 400_000
_MIN_TILES_PER_BLOCK = 4
# With a single tile to a panel, the weights are prefetched this many ahead.
_PREFETCH_DISTANCE = 2048
# oneDNN can use matrix units, which from this many rows on repays unpacking the weights for it.
_ROWS_WORTH_UNPACKING = 96 if "+amx-bf16" in FEATURES else np.inf
# Where an output's two weights are neighbours, the type that holds both.
_PAIR_DTYPES = {torch.bfloat16: torch.int32, torch.int32: torch.uint8}
# What a kernel is given for a bias or a norm that the model lacks.
EMPTY_VECTOR = np.zeros(0, np.float32)


def pack(weight: Tensor) -> Tensor:
    """Returns the weights as `[panels, inputs / 2, the weights of two inputs]`. Zeros fill up the last panel."""
    outputs, inputs = weight.shape
    if inputs % 2 and weight.dtype != torch.int32:
        raise InputError(f"The cpu back end needs even widths, not {inputs}. Pass --attention-backend reference.")
    if outputs % LANES:
        weight = functional.pad(weight, (0, 0, 0, -outputs % LANES))
    pair_dtype = _PAIR_DTYPES.get(weight.dtype)
    if pair_dtype:
        return weight.view(pair_dtype).unflatten(0, (-1, LANES)).transpose(1, 2).contiguous().view(weight.dtype)
    return weight.unflatten(0, (-1, LANES)).transpose(1, 2).reshape(-1, inputs // 2, 2 * LANES).contiguous()


def _by_output(weight: Tensor) -> np.ndarray:
    """Returns a view of packed weights as `[panels, LANES, inputs / 2, 2]`."""
    stored = as_array(weight)
    panels, pairs, _ = stored.shape
    if weight.dtype == torch.bfloat16:
        return stored.reshape(panels, pairs, LANES, 2).transpose(0, 2, 1, 3)
    return stored.reshape(panels, pairs, 2, LANES).transpose(0, 3, 1, 2)


def embed(token_ids: Tensor, matrix: Matrix) -> Tensor:
    # NumPy gathers from such a view faster than torch.
    panels, lanes = np.divmod(token_ids.numpy(), LANES)
    stored = np.ascontiguousarray(_by_output(matrix.weight)[panels, lanes])
    rows = torch.from_numpy(stored).flatten(1).view(matrix.weight.dtype).float()
    if matrix.scales is None:
        return rows
    return rows.mul_(matrix.scales.T.index_select(0, token_ids))


def _float32_pairs(block: np.ndarray) -> np.ndarray:
    return block.view(np.uint64)


def _bfloat16_pairs(block: np.ndarray) -> np.ndarray:
    rounded = np.empty(block.shape, np.uint16)
    simd.narrow_all(rounded, 0, block, 0, block.size)
    return rounded.view(np.uint32)


@intrinsic
def _as_pairs(_: Any, block: Any, scales: Any) -> Intrinsic:
    """Returns each two neighbouring inputs as one integer: as bfloat16 if the processor multiplies those in pairs.

    `scales` has the model's type, even where the weights are quantised.
    """
    if is_paired_for(scales):
        convert = _bfloat16_pairs
        result_type = types.uint32[:, ::1]
    else:
        convert = _float32_pairs
        result_type = types.uint64[:, ::1]

    def generate(context: Any, b: ir.IRBuilder, _: Any, arguments: list[ir.Value]) -> ir.Value:
        return context.compile_internal(b, convert, result_type(block), arguments[:1])

    return result_type(block, scales), generate


@njit(no_cpython_wrapper=True, error_model="numpy")
def _transpose_tiles(pairs: np.ndarray) -> np.ndarray:
    """Returns a block's inputs, flat, with each tile transposed if the inner loop takes it so."""
    rows, depth = pairs.shape
    flat = pairs.reshape(-1)
    if rows == 1 or not TRANSPOSES_TILES:
        return flat
    tiles = -(-rows // MAX_ROWS)
    tiled = np.empty(pairs.size + SQUARE_SIZE, pairs.dtype)
    for tile in range(tiles):
        start = tile * rows // tiles
        end = (tile + 1) * rows // tiles
        transpose(tiled[start * depth :], flat[start * depth :], end - start, depth)
    return tiled


@helper
def _store_tile(out: np.ndarray, sums: np.ndarray, bias: np.ndarray, first_output: int) -> None:
    """Writes one panel's sums, with any bias, to a tile's rows `out`. The last panel may reach past their end."""
    rows, outputs = out.shape
    for row in range(rows):
        if first_output + LANES <= outputs:
            vector = simd.load(sums, row * LANES)
            target = row * outputs + first_output
            if len(bias):
                vector = simd.add(vector, simd.load(bias, first_output))
            simd.store(out, target, vector)
        else:
            for column in range(first_output, outputs):
                total = sums[row * LANES + column - first_output]
                column_bias = bias[column] if len(bias) else np.float32(0)
                out[row, column] = total + column_bias


@helper
def _add_scaled(
    totals: np.ndarray,
    sums: np.ndarray,
    scales: np.ndarray,
    group: int,
    panels: range,
    rows: int,
    gain: float,
) -> None:
    """Scales the `sums` of one group of quantised inputs, and adds them to the `totals` of the groups before it."""
    for index, panel in enumerate(panels):
        scale_index = group * scales.shape[1] + panel * LANES
        simd.prefetch(scales, scale_index + LANES)
        scale = simd.multiply(simd.load(scales, scale_index), simd.splat(gain))
        for i in range(index * rows * LANES, (index + 1) * rows * LANES, LANES):
            earlier = simd.load(totals, i) if group else simd.splat(0.0)
            simd.store(totals, i, simd.multiply_add(simd.load(sums, i), scale, earlier))


@helper
def _multiply_panels(
    out: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    first_panel: int,
    num_panels: int,
    sums: np.ndarray,
) -> None:
    """Multiplies one block of rows by some panels. `x` is as `_transpose_tiles` gave it, and `out` has just its rows.

    A *run* is the panels that a tile takes at once. They lie far apart, and the next run takes the panel after each,
    so memory is read in a few long streams. Tiles and runs are as even in size as they can be.
    """
    rows = len(out)
    _, pairs, pair_width = weights.shape
    tiles = -(-rows // MAX_ROWS)
    panel_size = pairs * pair_width
    panels_per_run = min(MAX_PANELS, MAX_ROWS // rows) if rows <= FEW_ROWS else 1
    runs = -(-num_panels // panels_per_run)
    # Quantised weights are summed a group of inputs at a time, and the scaled totals kept in the rest of `sums`.
    groups = max(1, len(scales))
    totals = sums[MAX_ROWS * LANES :] if len(scales) else sums
    pairs_per_group = pairs // groups
    ahead_step = -(-pair_width // tiles)
    for run in range(runs):
        run_panels = range(first_panel + run, first_panel + num_panels, runs)
        for tile in range(tiles):
            start = tile * rows // tiles
            end = (tile + 1) * rows // tiles
            # With several tiles, each prefetches its share of the next panel.
            ahead = _PREFETCH_DISTANCE if tiles == 1 else panel_size + tile * panel_size // tiles
            for group in range(groups):
                first_pair = group * pairs_per_group
                multiply_tile(
                    sums,
                    x,
                    start * pairs,
                    end - start,
                    weights,
                    first_panel + run,
                    len(run_panels),
                    runs,
                    pairs,
                    first_pair,
                    first_pair + pairs_per_group,
                    ahead,
                    ahead_step,
                )
                if len(scales):
                    gain = codes.gain(weights)
                    _add_scaled(totals, sums, scales, group, run_panels, end - start, gain)
            for index, panel in enumerate(run_panels):
                _store_tile(out[start:end], totals[index * rows * LANES :], bias, panel * LANES)


@njit(no_cpython_wrapper=True, error_model="numpy")
def _multiply_on_thread(
    out: np.ndarray, x: np.ndarray, weights: np.ndarray, scales: np.ndarray, bias: np.ndarray, thread: int, threads: int
) -> None:
    """Does one thread's jobs. They are consecutive, so it reads its weights in order."""
    rows = len(x)
    panels = len(weights)
    sums = np.empty(2 * MAX_ROWS * LANES, np.float32)
    tile_bytes = 4 * x.shape[1] * MAX_ROWS
    rows_per_block = max(_MIN_TILES_PER_BLOCK, _BLOCK_BYTES // tile_bytes) * MAX_ROWS
    blocks = -(-rows // rows_per_block)
    first_job = thread * blocks * panels // threads
    end_job = (thread + 1) * blocks * panels // threads
    for block in range(first_job // panels, -(-end_job // panels)):
        start = block * rows // blocks
        end = (block + 1) * rows // blocks
        tiled = _transpose_tiles(_as_pairs(x[start:end], scales))
        first_panel = max(0, first_job - block * panels)
        end_panel = min(panels, end_job - block * panels)
        _multiply_panels(out[start:end], tiled, weights, scales, bias, first_panel, end_panel - first_panel, sums)


@kernel(parallel=True)
def linear_kernel(
    out: np.ndarray, x: np.ndarray, weights: np.ndarray, scales: np.ndarray, bias: np.ndarray, threads: int
) -> None:
    if threads == 1:
        # That is thread 0. For a literal, Numba would compile the function a second time.
        _multiply_on_thread(out, x, weights, scales, bias, threads - 1, threads)
    else:
        for thread in prange(threads):
            _multiply_on_thread(out, x, weights, scales, bias, np.intp(thread), threads)


def scales_array(matrix: Matrix) -> np.ndarray:
    """Returns the scales as the kernel takes them: of the model's type, with no groups if nothing is quantised."""
    if matrix.scales is not None:
        return as_array(matrix.scales)
    stack_shape = matrix.weight.shape[:-3]
    return as_array(matrix.weight.new_empty(*stack_shape, 0, 0))


def is_faster_in_torch(rows: int, dtype: torch.dtype) -> bool:
    return rows >= _ROWS_WORTH_UNPACKING and dtype == torch.bfloat16


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    return project(x, matrix, x.new_empty(len(x), matrix.outputs))


def grouped_linear(x: Tensor, matrices: Matrix, starts: Tensor) -> Tensor:
    return reference.grouped_linear(x, matrices, starts, project)


def project(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    if is_faster_in_torch(len(x), matrix.weight.dtype):
        return _project_in_torch(x, matrix, out)
    bias = EMPTY_VECTOR if matrix.bias is None else matrix.bias.numpy()
    linear_kernel(out.numpy(), x.numpy(), as_array(matrix.weight), scales_array(matrix), bias, match_torch_threads())
    return out


def _project_in_torch(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    """Unpacks bfloat16 weights, and leaves the product to torch."""
    weight, bias, outputs, _ = matrix
    unpacked = weight.view(torch.int32).transpose(1, 2).flatten(0, 1)[:outputs].contiguous().view(weight.dtype)
    out.copy_(functional.linear(x.to(weight.dtype), unpacked))
    if bias is not None:
        out.add_(bias)
    return out
