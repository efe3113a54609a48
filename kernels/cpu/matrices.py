"""Matrix products over packed weights. One row runs at the speed of memory, and many at that of the multipliers."""

from typing import Any

import numpy as np
import torch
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
from testbed.kernels.cpu.tiles import MAX_PANELS, MAX_ROWS, is_paired_for, multiply_tile
from testbed.kernels.cpu.transposing import SIDE, transpose
from testbed.kernels.interface import Matrix

# This much of the input stays in a core's own cache while all panels pass by.
_BLOCK_BYTES = 400_000
_MIN_TILES = 4
# With a single tile to a panel, the weights are fetched this many ahead.
_NEAR = 2048
# oneDNN can use matrix units, which from this many rows on repays unpacking the weights for it.
_ROWS_WORTH_UNPACKING = 96 if "+amx-bf16" in FEATURES else np.inf
# Where an output's two weights are neighbours, the type that holds both.
_PAIR_DTYPES = {torch.bfloat16: torch.int32, torch.int32: torch.uint8}
NO_BIAS = np.zeros(0, np.float32)


def pack(weight: Tensor) -> Tensor:
    """`[panels, inputs / 2, the weights of two inputs]`. The last panel is filled up with zeros."""
    (outputs, inputs), pair_dtype = weight.shape, _PAIR_DTYPES.get(weight.dtype)
    if inputs % 2 and weight.dtype != torch.int32:
        raise InputError(f"The cpu back end needs even widths, not {inputs}. Pass --attention-backend reference.")
    padded = functional.pad(weight, (0, 0, 0, -outputs % LANES)) if outputs % LANES else weight
    if pair_dtype:
        return padded.view(pair_dtype).unflatten(0, (-1, LANES)).transpose(1, 2).contiguous().view(weight.dtype)
    return padded.unflatten(0, (-1, LANES)).transpose(1, 2).reshape(-1, inputs // 2, 2 * LANES).contiguous()


def _by_output(weight: Tensor) -> Tensor:
    """A view of packed weights as `[panels, LANES, inputs / 2, 2]`."""
    if weight.dtype == torch.bfloat16:
        return weight.unflatten(2, (LANES, 2)).transpose(1, 2)
    return weight.unflatten(2, (2, LANES)).permute(0, 3, 1, 2)


def embed(token_ids: Tensor, matrix: Matrix) -> Tensor:
    rows = _by_output(matrix.weight)[token_ids // LANES, token_ids % LANES].flatten(1).float().contiguous()
    return rows if matrix.scales is None else rows.mul_(matrix.scales.T.index_select(0, token_ids))


def _as_pairs(block: np.ndarray) -> np.ndarray:
    return block.view(np.uint64)


def _as_rounded_pairs(block: np.ndarray) -> np.ndarray:
    short = np.empty(block.shape, np.uint16)
    simd.narrow_all(short, 0, block, 0, block.size)
    return short.view(np.uint32)


@intrinsic
def _pairs(_: Any, block: Any, scales: Any) -> Intrinsic:
    """Neighbouring inputs as one number, in the type that is multiplied with weights that have these scales."""
    is_paired = is_paired_for(scales)
    convert, result = (_as_rounded_pairs, types.uint32[:, ::1]) if is_paired else (_as_pairs, types.uint64[:, ::1])
    return result(block, scales), lambda context, b, _, given: context.compile_internal(
        b, convert, result(block), given[:1]
    )


@njit(no_cpython_wrapper=True, error_model="numpy")
def _tiled(pairs: np.ndarray) -> np.ndarray:
    """Each tile of rows transposed, so that the inner loop reads straight on."""
    (rows, depth), flat = pairs.shape, pairs.reshape(-1)
    if rows == 1:
        return flat
    tiles, tiled = -(-rows // MAX_ROWS), np.empty(pairs.size + SIDE, pairs.dtype)
    for tile in range(tiles):
        start, end = tile * rows // tiles, (tile + 1) * rows // tiles
        transpose(tiled[start * depth :], flat[start * depth :], end - start, depth)
    return tiled


@helper
def _store(out: np.ndarray, sums: np.ndarray, bias: np.ndarray, first: int) -> None:
    """`out` holds a tile's rows, and `sums` their outputs from `first` on."""
    rows, outputs = out.shape
    for row in range(rows):
        if first + LANES <= outputs:
            own = simd.load(sums, row * LANES)
            simd.store(out, row * outputs + first, simd.add(own, simd.load(bias, first)) if len(bias) else own)
        else:
            for column in range(first, outputs):
                out[row, column] = sums[row * LANES + column - first] + (bias[column] if len(bias) else np.float32(0))


@helper
def _add_scaled(
    totals: np.ndarray,
    sums: np.ndarray,
    scales: np.ndarray,
    group: int,
    first: int,
    panels: int,
    rows: int,
    gain: float,
) -> None:
    """Adds a group's `sums`, of the panels from `first` on, to the `totals` of the groups before it."""
    for panel in range(panels):
        place = group * scales.shape[1] + (first + panel) * LANES
        simd.prefetch(scales, place + panels * LANES)
        scale = simd.multiply(simd.load(scales, place), simd.splat(gain))
        for at in range(panel * rows * LANES, (panel + 1) * rows * LANES, LANES):
            before = simd.load(totals, at) if group else simd.splat(0.0)
            simd.store(totals, at, simd.multiply_add(simd.load(sums, at), scale, before))


@helper
def _multiply_panels(
    out: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    first: int,
    count: int,
    sums: np.ndarray,
) -> None:
    """`out` holds just the rows that `x` does. Tiles and runs of panels are as even as they can be."""
    rows, (_, pairs, width) = len(out), weights.shape
    tiles, size = -(-rows // MAX_ROWS), pairs * width
    runs = -(-count // (min(MAX_PANELS, MAX_ROWS // rows) if rows <= 2 else 1))
    groups, totals = max(1, len(scales)), sums[MAX_ROWS * LANES :] if len(scales) else sums
    depth, step = pairs // groups, -(-width // tiles)
    for run in range(runs):
        low, high = first + run * count // runs, first + (run + 1) * count // runs
        for tile in range(tiles):
            start, end = tile * rows // tiles, (tile + 1) * rows // tiles
            # Each tile fetches its share of the next panel.
            ahead = _NEAR if tiles == 1 else size + tile * size // tiles
            for group in range(groups):
                at = group * depth
                multiply_tile(
                    sums, x, start * pairs, end - start, weights, low, high - low, pairs, at, at + depth, ahead, step
                )
                if len(scales):
                    _add_scaled(totals, sums, scales, group, low, high - low, end - start, codes.gain(weights))
            for panel in range(low, high):
                _store(out[start:end], totals[(panel - low) * rows * LANES :], bias, panel * LANES)


@njit(no_cpython_wrapper=True, error_model="numpy")
def _multiply_share(
    out: np.ndarray, x: np.ndarray, weights: np.ndarray, scales: np.ndarray, bias: np.ndarray, share: int, shares: int
) -> None:
    """A share is a run of the pairs of a block of rows and a panel, so it reads its weights in order."""
    rows, panels, sums = len(x), len(weights), np.empty(2 * MAX_ROWS * LANES, np.float32)
    blocks = -(-rows // (max(_MIN_TILES, _BLOCK_BYTES // (4 * x.shape[1] * MAX_ROWS)) * MAX_ROWS))
    first_job, end_job = share * blocks * panels // shares, (share + 1) * blocks * panels // shares
    for block in range(first_job // panels, -(-end_job // panels)):
        start, end = block * rows // blocks, (block + 1) * rows // blocks
        operand = _tiled(_pairs(x[start:end], scales))
        low, high = max(0, first_job - block * panels), min(panels, end_job - block * panels)
        _multiply_panels(out[start:end], operand, weights, scales, bias, low, high - low, sums)


@kernel(parallel=True)
def linear_kernel(
    out: np.ndarray, x: np.ndarray, weights: np.ndarray, scales: np.ndarray, bias: np.ndarray, threads: int
) -> None:
    if threads == 1:
        _multiply_share(out, x, weights, scales, bias, threads - 1, threads)
    else:
        for thread in prange(threads):
            _multiply_share(out, x, weights, scales, bias, np.intp(thread), threads)


def scales_of(matrix: Matrix) -> np.ndarray:
    """Weights that are not quantised have no groups. Either way the array is of the model's type."""
    weight, scales = matrix.weight, matrix.scales
    return as_array(weight.new_empty(*weight.shape[:-3], 0, 0) if scales is None else scales)


def leaves_to_torch(rows: int, dtype: torch.dtype) -> bool:
    return rows >= _ROWS_WORTH_UNPACKING and dtype == torch.bfloat16


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    return project(x, matrix, x.new_empty(len(x), matrix.outputs))


def grouped_linear(x: Tensor, matrices: Matrix, starts: Tensor) -> Tensor:
    return reference.grouped_linear(x, matrices, starts, project)


def project(x: Tensor, matrix: Matrix, out: Tensor) -> Tensor:
    weight, bias, outputs, _ = matrix
    if leaves_to_torch(len(x), weight.dtype):
        plain = weight.view(torch.int32).transpose(1, 2).flatten(0, 1)[:outputs].contiguous().view(weight.dtype)
        out.copy_(functional.linear(x.to(weight.dtype), plain))
        return out if bias is None else out.add_(bias)
    arrays = as_array(weight), scales_of(matrix), NO_BIAS if bias is None else bias.numpy()
    linear_kernel(out.numpy(), x.numpy(), *arrays, match_torch_threads())
    return out
