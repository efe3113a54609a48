"""Transposes arrays a square at a time in registers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from testbed.kernels.cpu import emit
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import Intrinsic

SIDE = 16


@intrinsic
def _square(
    _: Any, target: Any, target_at: Any, rows: Any, source: Any, source_at: Any, columns: Any, last: Any
) -> Intrinsic:
    """Copies of row `last` stand in for those after it."""

    def build(b: ir.IRBuilder, to: ir.Value, to_at: ir.Value, to_step: ir.Value, *rest: ir.Value) -> None:
        data, at, step, most = rest
        counts, half = [at.type(own) for own in range(SIDE)], SIDE // 2
        starts = (b.add(at, b.mul(b.select(b.icmp_signed("<", own, most), own, most), step)) for own in counts)
        lines = [b.load(emit.address(b, data, start, SIDE), align=4) for start in starts]
        # Each round of interleaving moves one bit of the row's number into the column's.
        zips = [[first + n // 2 + n % 2 * SIDE for n in range(SIDE)] for first in (0, half)]
        for _ in range(SIDE.bit_length() - 1):
            lines = [emit.shuffle(b, lines[n], lines[n + half], picks) for n in range(half) for picks in zips]
        for count, line in zip(counts, lines, strict=True):
            b.store(line, emit.address(b, to, b.add(to_at, b.mul(count, to_step)), SIDE), align=4)

    return emit.lower(types.void(target, *[types.intp] * 2, source, *[types.intp] * 3), build)


@helper
def transpose(target: np.ndarray, source: np.ndarray, rows: int, columns: int) -> None:
    """Both are flat. Up to SIDE elements past the result are overwritten."""
    in_squares = columns - columns % SIDE
    # A square of too few rows spills over the start of the next column, so it goes first.
    for row in range((rows - 1) // SIDE * SIDE, -1, -SIDE):
        for column in range(0, in_squares, SIDE):
            _square(target, column * rows + row, rows, source, row * columns + column, columns, rows - 1 - row)
    for column in range(in_squares, columns):
        for row in range(rows):
            target[column * rows + row] = source[row * columns + column]
