"""A float32 vector type for Numba code.

LLVM's auto-vectoriser will not hold a tile of sums in registers, so the kernels spell their vectors out.
Everything here is portable IR, which LLVM maps to whatever registers the processor has.

Arrays are C-contiguous, an index counts elements from their start, and nothing is bounds-checked.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from testbed.kernels.cpu import emit
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import Intrinsic

# How many elements a loop converts at once with `widen` or `narrow`.
CONVERT_WIDTH = 16


class _VectorType(types.Type):
    """Numba's name for LANES floats."""


VECTOR = _VectorType("float32_vector")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, emit.FLOATS))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Intrinsic:
    """Loads a vector from an array of any of the STORAGE_DTYPES."""

    def build(b: ir.IRBuilder, data: ir.Value, index: ir.Value) -> ir.Value:
        return emit.to_float32(b, b.load(emit.address(b, data, index), align=1), array.dtype)

    return emit.lower(VECTOR(array, types.intp), build)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Intrinsic:
    def build(b: ir.IRBuilder, data: ir.Value, index: ir.Value, x: ir.Value) -> None:
        b.store(x, emit.address(b, data, index), align=4)

    return emit.lower(types.void(array, types.intp, VECTOR), build)


@intrinsic
def splat(_: Any, scalar: Any) -> Intrinsic:
    """Returns a vector with the scalar in every lane."""
    return emit.lower(VECTOR(types.float32), emit.splat)


@intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Intrinsic:
    """Returns `splat(array[index])`, less the test for a negative index, which is too dear for an inner loop."""
    return emit.lower(VECTOR(array, types.intp), lambda b, data, index: emit.splat(b, b.load(b.gep(data, [index]))))


@intrinsic
def add(_: Any, x: Any, y: Any) -> Intrinsic:
    return emit.lower(VECTOR(VECTOR, VECTOR), ir.IRBuilder.fadd)


@intrinsic
def subtract(_: Any, x: Any, y: Any) -> Intrinsic:
    return emit.lower(VECTOR(VECTOR, VECTOR), ir.IRBuilder.fsub)


@intrinsic
def multiply(_: Any, x: Any, y: Any) -> Intrinsic:
    return emit.lower(VECTOR(VECTOR, VECTOR), ir.IRBuilder.fmul)


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> Intrinsic:
    return emit.lower(VECTOR(VECTOR, VECTOR, VECTOR), emit.fma)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Intrinsic:
    return emit.lower(VECTOR(VECTOR, VECTOR), emit.maximum)


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> Intrinsic:
    return emit.lower(types.float32(VECTOR), lambda b, x: emit.reduce(b, x, ir.IRBuilder.fadd))


@intrinsic
def max_of_lanes(_: Any, vector: Any) -> Intrinsic:
    return emit.lower(types.float32(VECTOR), lambda b, x: emit.reduce(b, x, emit.maximum))


@intrinsic
def exp2(_: Any, vector: Any) -> Intrinsic:
    """Returns `2 ** x` for x <= 0, to float32's precision, and exactly 0 from -127 down."""
    return emit.lower(VECTOR(VECTOR), emit.exp2)


@intrinsic(prefer_literal=True)
def widen(_: Any, target: Any, target_index: Any, source: Any, source_index: Any, count: Any) -> Intrinsic:
    """Copies `count` (a constant) elements of FP8 or one of the STORAGE_DTYPES into a float32 array."""

    def build(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        target_data, target_index, source_data, source_index, _ = arguments
        stored = b.load(emit.address(b, source_data, source_index, count.literal_value), align=1)
        wide = emit.to_float32(b, stored, source.dtype)
        b.store(wide, emit.address(b, target_data, target_index, count.literal_value), align=4)

    return emit.lower(types.void(target, types.intp, source, types.intp, count), build)


@intrinsic(prefer_literal=True)
def narrow(_: Any, target: Any, target_index: Any, source: Any, source_index: Any, count: Any) -> Intrinsic:
    """Rounds `count` (a constant) float32 elements into an array of FP8 or one of the STORAGE_DTYPES."""

    def build(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        target_data, target_index, source_data, source_index, _ = arguments
        wide = b.load(emit.address(b, source_data, source_index, count.literal_value), align=4)
        stored = emit.from_float32(b, wide, target.dtype)
        b.store(stored, emit.address(b, target_data, target_index, count.literal_value), align=1)

    return emit.lower(types.void(target, types.intp, source, types.intp, count), build)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Intrinsic:
    """Prefetches a vector's worth of elements into the L1 cache."""

    def build(b: ir.IRBuilder, data: ir.Value, index: ir.Value) -> None:
        emit.prefetch(b, b.gep(data, [index]), emit.LANES * array.dtype.bitwidth // 8, emit.L1_CACHE)

    return emit.lower(types.void(array, types.intp), build)


@intrinsic
def silu(_: Any, vector: Any) -> Intrinsic:
    """Returns `x * sigmoid(x)`, by way of `exp(-abs(x))`, which cannot overflow."""

    def build(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        one = emit.FLOATS(1.0)
        is_negative = b.fcmp_ordered("<", x, emit.FLOATS(0.0))
        minus_abs = b.select(is_negative, x, b.fneg(x))
        power = emit.exp2(b, b.fmul(minus_abs, emit.FLOATS(math.log2(math.e))))
        return b.fdiv(b.fmul(x, b.select(is_negative, power, one)), b.fadd(one, power))

    return emit.lower(VECTOR(VECTOR), build)


@intrinsic
def mask_outside(_: Any, positions: Any, start: Any, end: Any, scores: Any) -> Intrinsic:
    """Returns the scores of the lanes whose positions lie from `start` up to `end`, and -inf in the others."""

    def build(b: ir.IRBuilder, positions: ir.Value, start: ir.Value, end: ir.Value, scores: ir.Value) -> ir.Value:
        from_start = b.fcmp_ordered(">=", positions, emit.splat(b, start))
        before_end = b.fcmp_ordered("<", positions, emit.splat(b, end))
        return b.select(b.and_(from_start, before_end), scores, emit.FLOATS(-math.inf))

    return emit.lower(VECTOR(VECTOR, types.float32, types.float32, VECTOR), build)


def _fold_runs(b: ir.IRBuilder, x: ir.Value, y: ir.Value, run: int) -> ir.Value:
    """Adds the two halves of each run of so many lanes, in `x` and then, if that is another vector, in `y`."""
    num_lanes = x.type.count
    if y is not x:
        num_lanes *= 2
    lower_halves = [lane for lane in range(num_lanes) if lane % run < run // 2]
    upper_halves = [lane + run // 2 for lane in lower_halves]
    return b.fadd(emit.shuffle(b, x, y, lower_halves), emit.shuffle(b, x, y, upper_halves))


@intrinsic
def store_sums(_: Any, array: Any, index: Any, stride: Any, x0: Any, x1: Any, x2: Any, x3: Any) -> Intrinsic:
    """Stores the sum of each vector's lanes, `stride` apart. Adding them together takes half the shuffles."""

    def build(b: ir.IRBuilder, data: ir.Value, index: ir.Value, stride: ir.Value, *vectors: ir.Value) -> None:
        # Each fold halves `run`, the number of lanes that hold one vector's partial sums.
        run = emit.LANES
        first, second, third, fourth = (_fold_runs(b, x, x, run) for x in vectors)
        run //= 2
        first_two = _fold_runs(b, first, second, run)
        last_two = _fold_runs(b, third, fourth, run)
        run //= 2
        sums = _fold_runs(b, first_two, last_two, run)
        run //= 2
        while run > 1:
            sums = _fold_runs(b, sums, sums, run)
            run //= 2
        for lane in range(4):
            total = b.extract_element(sums, emit.I32(lane))
            b.store(total, b.gep(data, [b.add(index, b.mul(stride, stride.type(lane)))]))

    return emit.lower(types.void(array, types.intp, types.intp, VECTOR, VECTOR, VECTOR, VECTOR), build)


@intrinsic
def paired(_: Any, first: Any, second: Any) -> Intrinsic:
    """Packs two vectors into one of bfloat16 pairs, which a paired product takes. Ties round away from zero."""

    def build(b: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
        half_of_last_digit = emit.INTS(1 << 15)
        low = b.add(b.bitcast(first, emit.INTS), half_of_last_digit)
        high = b.add(b.bitcast(second, emit.INTS), half_of_last_digit)
        return b.bitcast(b.or_(b.lshr(low, emit.INTS(16)), b.and_(high, emit.INTS(-1 << 16))), emit.FLOATS)

    return emit.lower(VECTOR(VECTOR, VECTOR), build)


@helper
def narrow_all(target: np.ndarray, target_start: int, source: np.ndarray, source_start: int, count: int) -> None:
    """Does what `narrow` does, for a `count` that need not be a constant."""
    vectors_end = count - count % CONVERT_WIDTH
    for i in range(0, vectors_end, CONVERT_WIDTH):
        narrow(target, target_start + i, source, source_start + i, CONVERT_WIDTH)
    for i in range(vectors_end, count):
        narrow(target, target_start + i, source, source_start + i, 1)
