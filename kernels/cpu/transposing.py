"""Transposes arrays a square at a time in registers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from testbed.kernels.cpu import emit
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import Intrinsic

SQUARE_SIZE = 16
_HALF = SQUARE_SIZE // 2
# Shuffles that take lanes from two vectors in turn: from their lower halves, and from their upper ones.
_INTERLEAVE_LOW = [n // 2 + n % 2 * SQUARE_SIZE for n in range(SQUARE_SIZE)]
_INTERLEAVE_HIGH = [_HALF + lane for lane in _INTERLEAVE_LOW]


@intrinsic
def _transpose_square(
    _: Any, target: Any, target_start: Any, rows: Any, source: Any, source_start: Any, columns: Any, last_row: Any
) -> Intrinsic:
    """Transposes one square of a `[rows, columns]` source. Copies of its `last_row` stand in for any after that."""

    def build(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        target, target_start, rows, source, source_start, columns, last_row = arguments
        numbers = [rows.type(number) for number in range(SQUARE_SIZE)]
        lines = []
        for number in numbers:
            row = b.select(b.icmp_signed("<", number, last_row), number, last_row)
            start = b.add(source_start, b.mul(row, columns))
            lines.append(b.load(emit.address(b, source, start, SQUARE_SIZE), align=4))
        # Each round of interleaving moves one bit of the row's number into the column's.
        for _ in range(SQUARE_SIZE.bit_length() - 1):
            interleaved = []
            for first, second in zip(lines[:_HALF], lines[_HALF:], strict=True):
                interleaved.append(emit.shuffle(b, first, second, _INTERLEAVE_LOW))
                interleaved.append(emit.shuffle(b, first, second, _INTERLEAVE_HIGH))
            lines = interleaved
        for number, line in zip(numbers, lines, strict=True):
            start = b.add(target_start, b.mul(number, rows))
            b.store(line, emit.address(b, target, start, SQUARE_SIZE), align=4)

    return emit.lower(types.void(target, types.intp, types.intp, source, types.intp, types.intp, types.intp), build)


@helper
def transpose(target: np.ndarray, source: np.ndarray, rows: int, columns: int) -> None:
    """Transposes `[rows, columns]` between flat arrays. Up to SQUARE_SIZE elements past the result are overwritten."""
    squares_end = columns - columns % SQUARE_SIZE
    # A square of too few rows spills over the start of the next column, so it goes first.
    for row in range((rows - 1) // SQUARE_SIZE * SQUARE_SIZE, -1, -SQUARE_SIZE):
        for column in range(0, squares_end, SQUARE_SIZE):
            _transpose_square(
                target, column * rows + row, rows, source, row * columns + column, columns, rows - 1 - row
            )
    for column in range(squares_end, columns):
        for row in range(rows):
            target[column * rows + row] = source[row * columns + column]
