"""A float32 vector type for Numba code.

LLVM's auto-vectoriser will not hold a tile of sums in registers, so the kernels spell their vectors out.
Everything here is portable IR, which LLVM maps to whatever registers the processor has.

Arrays are C-contiguous, an index counts elements from their start, and nothing is bounds-checked.
Numba's disk cache watches only a kernel's own file: after editing this one, delete the `__pycache__` by it.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

_features = numba.config.CPU_FEATURES
LANES = 32 if "+avx512f" in (codegen.get_host_cpu_features() if _features is None else _features) else 16
"""Two registers' worth, so that four vectors of sums keep both multipliers busy and still do not spill."""
SQUARE = 16
"""The side of the square that `transpose_square` moves."""

STORAGE_DTYPES = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}
"""Numba has no 16-bit floats. They travel as integers, whose signedness tells `widen` the format."""

_F32, _I32 = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


class _VectorType(types.Type):
    """Numba's name for LANES floats."""


_VECTOR = _VectorType("float32_vector")
register_model(_VectorType)(lambda manager, type_: models.PrimitiveModel(manager, type_, _FLOATS))

_Intrinsic = tuple[Any, Callable[..., ir.Value | None]]


def _lower(signature: Any, emit: Callable[..., ir.Value | None]) -> _Intrinsic:
    """Let `emit(builder, *arguments)` build an intrinsic. It gets each array as a pointer to its data."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value | None:
        arguments = [
            context.make_array(type_)(context, builder, value).data if isinstance(type_, types.Array) else value
            for type_, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *arguments)

    return signature, generate


def _address(b: ir.IRBuilder, data: ir.Value, index: ir.Value, lanes: int = LANES) -> ir.Value:
    return b.bitcast(b.gep(data, [index]), ir.VectorType(data.type.pointee, lanes).as_pointer())


def _shuffle(b: ir.IRBuilder, x: ir.Value, y: ir.Value, picks: list[int]) -> ir.Value:
    return b.shuffle_vector(x, y, ir.VectorType(_I32, len(picks))(picks))


def _splat(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    first = b.insert_element(_FLOATS(ir.Undefined), x, _I32(0))
    return _shuffle(b, first, first, [0] * LANES)


def _fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.fmuladd.v{LANES}f32"), [x, y, z])


def _maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _fold(b: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    while (count := x.type.count) > 1:
        lanes = list(range(count))
        x = combine(b, _shuffle(b, x, x, lanes[: count // 2]), _shuffle(b, x, x, lanes[count // 2 :]))
    return b.extract_element(x, _I32(0))


def _to_float32(b: ir.IRBuilder, stored: ir.Value, dtype: Any) -> ir.Value:
    if dtype == types.float32:
        return stored
    ints, floats = ir.VectorType(_I32, stored.type.count), ir.VectorType(_F32, stored.type.count)
    bits = b.zext(stored, ints)
    if dtype == types.uint16:  # A bfloat16 is the upper half of a float32.
        return b.bitcast(b.shl(bits, ints(16)), floats)
    # By hand, because without F16C LLVM would call a routine that Numba does not link.
    magnitude = b.and_(bits, ints(0x7FFF))
    rebiased = b.fmul(b.bitcast(b.shl(magnitude, ints(13)), floats), floats(2.0 ** (127 - 15)))
    not_finite = b.select(b.icmp_signed(">=", magnitude, ints(0x7C00)), ints(0x7F800000), ints(0))
    sign = b.shl(b.xor(bits, magnitude), ints(16))
    return b.bitcast(b.or_(b.bitcast(rebiased, ints), b.or_(sign, not_finite)), floats)


@intrinsic
def load(_: Any, array: Any, index: Any) -> _Intrinsic:
    return _lower(_VECTOR(array, types.intp), lambda b, data, at: b.load(_address(b, data, at), align=4))


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> _Intrinsic:
    def emit(b: ir.IRBuilder, data: ir.Value, at: ir.Value, x: ir.Value) -> None:
        b.store(x, _address(b, data, at), align=4)

    return _lower(types.void(array, types.intp, _VECTOR), emit)


@intrinsic
def splat(_: Any, scalar: Any) -> _Intrinsic:
    return _lower(_VECTOR(types.float32), _splat)


@intrinsic
def broadcast(_: Any, array: Any, index: Any) -> _Intrinsic:
    """`splat(array[index])`, less the test for a negative index, which is too dear for an inner loop."""
    return _lower(_VECTOR(array, types.intp), lambda b, data, at: _splat(b, b.load(b.gep(data, [at]))))


@intrinsic
def add(_: Any, x: Any, y: Any) -> _Intrinsic:
    return _lower(_VECTOR(_VECTOR, _VECTOR), ir.IRBuilder.fadd)


@intrinsic
def multiply(_: Any, x: Any, y: Any) -> _Intrinsic:
    return _lower(_VECTOR(_VECTOR, _VECTOR), ir.IRBuilder.fmul)


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> _Intrinsic:
    return _lower(_VECTOR(_VECTOR, _VECTOR, _VECTOR), _fma)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> _Intrinsic:
    return _lower(_VECTOR(_VECTOR, _VECTOR), _maximum)


@intrinsic
def sum_of_lanes(_: Any, vector: Any) -> _Intrinsic:
    return _lower(types.float32(_VECTOR), lambda b, x: _fold(b, x, ir.IRBuilder.fadd))


@intrinsic
def max_of_lanes(_: Any, vector: Any) -> _Intrinsic:
    return _lower(types.float32(_VECTOR), lambda b, x: _fold(b, x, _maximum))


@intrinsic
def exp2(_: Any, vector: Any) -> _Intrinsic:
    """2 ** x for x <= 0, to float32's precision, and exactly 0 from -127 down."""

    def emit(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        x = _maximum(b, _FLOATS(-127.0), x)
        # Floats of this size are whole numbers, so adding it rounds x and leaves x + 127 in the low bits.
        shifter = _FLOATS(2.0**23 + 127)
        shifted = b.fadd(x, shifter)
        whole_power = b.bitcast(b.shl(b.bitcast(shifted, _INTS), _INTS(23)), _FLOATS)
        fraction = b.fsub(x, b.fsub(shifted, shifter))
        series, *lower_terms = (_FLOATS(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))
        for term in lower_terms:
            series = _fma(b, series, fraction, term)
        return b.fmul(series, whole_power)

    return _lower(_VECTOR(_VECTOR), emit)


@intrinsic(prefer_literal=True)
def widen(_: Any, target: Any, target_index: Any, source: Any, source_index: Any, count: Any) -> _Intrinsic:
    """Copy `count` (a constant) elements of one of the STORAGE_DTYPES into a float32 array."""

    def emit(b: ir.IRBuilder, to: ir.Value, to_at: ir.Value, data: ir.Value, at: ir.Value, _: Any) -> None:
        stored = b.load(_address(b, data, at, count.literal_value), align=2)
        b.store(_to_float32(b, stored, source.dtype), _address(b, to, to_at, count.literal_value), align=4)

    return _lower(types.void(target, types.intp, source, types.intp, count), emit)


@intrinsic
def transpose_square(
    _: Any, target: Any, target_index: Any, target_stride: Any, source: Any, index: Any, stride: Any
) -> _Intrinsic:
    """Transpose the float32 square whose corner is at `index` and whose rows are `stride` apart."""

    def row_addresses(b: ir.IRBuilder, data: ir.Value, at: ir.Value, step: ir.Value) -> list[ir.Value]:
        return [_address(b, data, b.add(at, b.mul(step, step.type(i))), SQUARE) for i in range(SQUARE)]

    def emit(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        rows = [b.load(address, align=4) for address in row_addresses(b, *arguments[3:])]
        half = SQUARE // 2
        zipped = [lane for i in range(SQUARE) for lane in (i, SQUARE + i)]
        # Each round of interleaving rotates an element's (row, column) bits by one place.
        for _round in range(half.bit_length()):
            rows = [
                _shuffle(b, rows[i], rows[half + i], picks)
                for i in range(half)
                for picks in (zipped[:SQUARE], zipped[SQUARE:])
            ]
        for row, address in zip(rows, row_addresses(b, *arguments[:3]), strict=True):
            b.store(row, address, align=4)

    return _lower(types.void(target, types.intp, types.intp, source, types.intp, types.intp), emit)
