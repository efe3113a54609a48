"""The product of a few rows, which only waits for its weights, whether those are quantised or not.

Tiles of outputs are narrow, so that every multiprocessor has some, and the warps of one share out its inputs.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix
from testbed.kernels.triton.codes import LEAST_INPUTS, as_words, first_inputs, steps_of
from testbed.kernels.triton.launch import HOPPER, admit_next, await_earlier, launch

_MOST_ROWS = 16
_PREFETCH = tl.constexpr("cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;")
# A piece that is fetched ahead must be a multiple of 16 bytes, and a row has at most 16 pieces.
_AHEAD_MULTIPLE = 256


@triton.jit
def _fetch_ahead(
    rows: tl.tensor, last: tl.tensor, size: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, WARPS: tl.constexpr
) -> None:
    """Brings the first `size` bytes of each row to the L2 cache, and does not wait. Each thread asks for one piece."""
    pieces, share = tl.arange(0, 32 * WARPS), size // (32 * WARPS // ROWS)
    places = (rows + tl.minimum(pieces % ROWS, last) * WIDTH).to(tl.int64) + pieces // ROWS * share
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [places, share], tl.int32, False, 1)


@triton.jit(do_not_specialize=["num_rows", "bytes_ahead", "early"])
def few_rows_kernel(
    output: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_rows: tl.tensor,
    num_outputs: tl.tensor,
    scale_stride: tl.tensor,
    bytes_ahead: tl.tensor,
    early: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PER_WORD: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    WARPS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """One program takes one tile of outputs. At each turn a warp takes one tile of inputs, within one group."""
    WIDTH: tl.constexpr = INPUTS // PER_WORD
    first_output = tl.program_id(0) * TILE_OUTPUTS
    codes += first_output.to(tl.int64) * WIDTH
    # The small kernels before this one leave the memory idle.
    if ARCH == HOPPER:  # noqa: SIM102
        if bytes_ahead > 0:
            _fetch_ahead(codes, num_outputs - 1 - first_output, bytes_ahead, TILE_OUTPUTS, WIDTH, WARPS)
    await_earlier(ARCH)
    if early > 0:
        admit_next(ARCH)

    rows, places = tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, TILE_OUTPUTS)[:, None]
    outputs = first_output + places
    is_row, is_output = rows < num_rows, outputs < num_outputs
    starts, words = tl.arange(0, WARPS)[:, None, None] * TILE_INPUTS, tl.arange(0, TILE_INPUTS // PER_WORD)
    x += starts + first_inputs(words, PER_WORD)[None, :, None] + rows[None] * INPUTS
    codes += starts // PER_WORD + places[None] * WIDTH + words[None, None, :]

    sums = tl.zeros([WARPS, TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for first in range(0, INPUTS, WARPS * TILE_INPUTS):
        is_stored, is_factor = is_output[None], is_row[None]
        if INPUTS % (WARPS * TILE_INPUTS):
            is_stored, is_factor = is_stored & (first + starts < INPUTS), is_factor & (first + starts < INPUTS)
        stored = tl.load(codes + first // PER_WORD, is_stored, other=0)
        own = tl.zeros_like(sums) if GROUP < INPUTS else sums
        for part in tl.static_range(PER_WORD):
            factors = tl.load(x + first + 8 * part, is_factor, other=0.0)
            own = tl.dot(steps_of(stored, part, factors.dtype, ARCH), factors, own)
        if GROUP < INPUTS:
            scale = tl.load(scales + (first + starts) // GROUP * scale_stride + outputs[None], is_stored, other=0.0)
            own = sums + own * scale
        sums = own
    admit_next(ARCH)

    total = tl.sum(sums, axis=0)
    if scales is not None and GROUP == INPUTS:
        total *= tl.load(scales + outputs, is_output, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + outputs, is_output, other=0.0).to(tl.float32)
    tl.store(output + rows * num_outputs + outputs, total.to(output.dtype.element_ty), is_row & is_output)


class _Tiling(NamedTuple):
    outputs: int
    # For each warp.
    inputs: int
    num_warps: int
    num_stages: int
    # Of each row of weights.
    bytes_ahead: int = 0
    early: int = 0


def _choose_tiling(rows: int, codes: Tensor) -> _Tiling:
    if codes.dtype == torch.int32:
        return _Tiling(outputs=32, inputs=128, num_warps=4, num_stages=3)
    if codes.element_size() == 1:
        return _Tiling(outputs=16, inputs=128, num_warps=4, num_stages=3)
    return _Tiling(outputs=16, inputs=128, num_warps=4, num_stages=3)


def _group_of(x: Tensor, matrix: Matrix) -> int:
    return x.shape[1] // (1 if matrix.scales is None else len(matrix.scales))


def takes(x: Tensor, matrix: Matrix) -> bool:
    return len(x) <= _MOST_ROWS and x.element_size() == 2 and _group_of(x, matrix) % LEAST_INPUTS == 0


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    codes, bias, outputs, scales = matrix
    (rows, inputs), group, tiling = x.shape, _group_of(x, matrix), _choose_tiling(len(x), codes)
    output, (words, per_word) = x.new_empty(rows, outputs), as_words(codes)
    bytes_ahead = min(tiling.bytes_ahead, codes.nbytes // outputs // _AHEAD_MULTIPLE * _AHEAD_MULTIPLE)
    launch(
        few_rows_kernel,
        (triton.cdiv(outputs, tiling.outputs),),
        *(output, x, words, scales, bias, rows, outputs, 0 if scales is None else scales.stride(0), bytes_ahead),
        tiling.early,
        INPUTS=inputs,
        GROUP=group,
        PER_WORD=per_word,
        TILE_ROWS=8 if rows <= 8 else _MOST_ROWS,
        TILE_OUTPUTS=tiling.outputs,
        TILE_INPUTS=math.gcd(tiling.inputs, group),
        WARPS=tiling.num_warps,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
    return output
