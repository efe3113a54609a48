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

_PIECE = 16


class _VectorType(types.Type):
    """Numba's name for LANES floats."""


VECTOR = _VectorType("float32_vector")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, emit.FLOATS))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Intrinsic:
    """From an array of any of the STORAGE_DTYPES."""

    def build(b: ir.IRBuilder, data: ir.Value, at: ir.Value) -> ir.Value:
        return emit.to_float32(b, b.load(emit.address(b, data, at), align=1), array.dtype)

    return emit.lower(VECTOR(array, types.intp), build)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Intrinsic:
    def build(b: ir.IRBuilder, data: ir.Value, at: ir.Value, x: ir.Value) -> None:
        b.store(x, emit.address(b, data, at), align=4)

    return emit.lower(types.void(array, types.intp, VECTOR), build)


@intrinsic
def splat(_: Any, scalar: Any) -> Intrinsic:
    return emit.lower(VECTOR(types.float32), emit.splat)


@intrinsic
def broadcast(_: Any, array: Any, index: Any) -> Intrinsic:
    """`splat(array[index])`, less the test for a negative index, which is too dear for an inner loop."""
    return emit.lower(VECTOR(array, types.intp), lambda b, data, at: emit.splat(b, b.load(b.gep(data, [at]))))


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
    return emit.lower(types.float32(VECTOR), lambda b, x: emit.fold(b, x, ir.IRBuilder.fadd))


@intrinsic
def max_of_lanes(_: Any, vector: Any) -> Intrinsic:
    return emit.lower(types.float32(VECTOR), lambda b, x: emit.fold(b, x, emit.maximum))


@intrinsic
def exp2(_: Any, vector: Any) -> Intrinsic:
    """2 ** x for x <= 0, to float32's precision, and exactly 0 from -127 down."""

    return emit.lower(VECTOR(VECTOR), emit.exp2)


@intrinsic(prefer_literal=True)
def widen(_: Any, target: Any, target_index: Any, source: Any, source_index: Any, count: Any) -> Intrinsic:
    """Copy `count` (a constant) elements of one of the STORAGE_DTYPES into a float32 array."""

    def build(b: ir.IRBuilder, to: ir.Value, to_at: ir.Value, data: ir.Value, at: ir.Value, _: Any) -> None:
        stored = b.load(emit.address(b, data, at, count.literal_value), align=1)
        b.store(emit.to_float32(b, stored, source.dtype), emit.address(b, to, to_at, count.literal_value), align=4)

    return emit.lower(types.void(target, types.intp, source, types.intp, count), build)


@intrinsic(prefer_literal=True)
def narrow(_: Any, target: Any, target_index: Any, source: Any, source_index: Any, count: Any) -> Intrinsic:
    """The reverse of `widen`."""

    def build(b: ir.IRBuilder, to: ir.Value, to_at: ir.Value, data: ir.Value, at: ir.Value, _: Any) -> None:
        wide = b.load(emit.address(b, data, at, count.literal_value), align=4)
        b.store(emit.from_float32(b, wide, target.dtype), emit.address(b, to, to_at, count.literal_value), align=1)

    return emit.lower(types.void(target, types.intp, source, types.intp, count), build)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Intrinsic:
    """A vector's worth."""

    def build(b: ir.IRBuilder, data: ir.Value, at: ir.Value) -> None:
        emit.prefetch(b, b.gep(data, [at]), emit.LANES * array.dtype.bitwidth // 8, emit.FIRST_CACHE)

    return emit.lower(types.void(array, types.intp), build)


@intrinsic
def silu(_: Any, vector: Any) -> Intrinsic:
    def build(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        is_negative, one = b.fcmp_ordered("<", x, emit.FLOATS(0.0)), emit.FLOATS(1.0)
        small = emit.exp2(b, b.fmul(b.select(is_negative, x, b.fneg(x)), emit.FLOATS(math.log2(math.e))))
        return b.fdiv(b.fmul(x, b.select(is_negative, small, one)), b.fadd(one, small))

    return emit.lower(VECTOR(VECTOR), build)


@intrinsic
def within(_: Any, positions: Any, low: Any, end: Any, scores: Any) -> Intrinsic:
    """The scores of the lanes whose positions lie from `low` up to `end`, and -inf in the others."""

    def build(b: ir.IRBuilder, at: ir.Value, first: ir.Value, last: ir.Value, x: ir.Value) -> ir.Value:
        inside = b.and_(b.fcmp_ordered(">=", at, emit.splat(b, first)), b.fcmp_ordered("<", at, emit.splat(b, last)))
        return b.select(inside, x, emit.FLOATS(-math.inf))

    return emit.lower(VECTOR(VECTOR, types.float32, types.float32, VECTOR), build)


@intrinsic
def store_sums(_: Any, array: Any, index: Any, stride: Any, x0: Any, x1: Any, x2: Any, x3: Any) -> Intrinsic:
    """Stores the sum of each vector's lanes, `stride` apart. Adding them together takes half the shuffles."""

    def build(b: ir.IRBuilder, data: ir.Value, at: ir.Value, step: ir.Value, *vectors: ir.Value) -> None:
        def halved(x: ir.Value, y: ir.Value, span: int) -> ir.Value:
            """Each run of `span` lanes of x and then y, folded in half."""
            lanes = range(x.type.count * (1 if y is x else 2))
            return b.fadd(
                *(emit.shuffle(b, x, y, [n for n in lanes if (n % span < span // 2) == low]) for low in (True, False))
            )

        span = emit.LANES // 2
        first, second, third, fourth = (halved(x, x, 2 * span) for x in vectors)
        sums, span = halved(halved(first, second, span), halved(third, fourth, span), span // 2), span // 4
        while span > 1:
            sums, span = halved(sums, sums, span), span // 2
        for lane in range(4):
            b.store(b.extract_element(sums, emit.I32(lane)), b.gep(data, [b.add(at, b.mul(step, step.type(lane)))]))

    return emit.lower(types.void(array, types.intp, types.intp, *[VECTOR] * 4), build)


@intrinsic
def paired(_: Any, first: Any, second: Any) -> Intrinsic:
    """Each lane holds both, rounded to bfloat16 with ties away from zero. That is what a paired product takes."""

    def build(b: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
        low, high = (b.add(b.bitcast(own, emit.INTS), emit.INTS(1 << 15)) for own in vectors)
        return b.bitcast(b.or_(b.lshr(low, emit.INTS(16)), b.and_(high, emit.INTS(-1 << 16))), emit.FLOATS)

    return emit.lower(VECTOR(VECTOR, VECTOR), build)


@helper
def narrow_all(target: np.ndarray, target_at: int, source: np.ndarray, source_at: int, count: int) -> None:
    in_vectors = count - count % _PIECE
    for at in range(0, in_vectors, _PIECE):
        narrow(target, target_at + at, source, source_at + at, _PIECE)
    for at in range(in_vectors, count):
        narrow(target, target_at + at, source, source_at + at, 1)
