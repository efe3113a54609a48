"""Pieces of LLVM IR that the intrinsics are built from. Each takes the builder first."""

import math
from collections.abc import Callable
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen

FEATURES = (codegen.get_host_cpu_features() if (_named := numba.config.CPU_FEATURES) is None else _named).split(",")
LANES = 32 if "+avx512f" in FEATURES else 16
"""Two registers' worth, so that four vectors of sums keep both multipliers busy and still do not spill."""

STORAGE_DTYPES = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}
"""Numba has no 16-bit floats. They travel as integers, whose signedness tells `widen` the format. So does FP8."""
# The binary digits after the point, the exponent's bias, and the largest value.
_FP8 = {types.uint8: (3, 7, 448.0), types.int8: (2, 15, 57344.0)}

E4M3_SHRINKAGE = 256.0
# LLVM's localities for a prefetch. What is read once pushes nothing else out.
READ_ONCE, SECOND_CACHE, FIRST_CACHE = 0, 2, 3

F32, I32, I16, I8 = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(8)
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


Intrinsic = tuple[Any, Callable[..., ir.Value | None]]


def lower(signature: Any, emit: Callable[..., ir.Value | None]) -> Intrinsic:
    """Let `emit(builder, *arguments)` build an intrinsic. It gets each array as a pointer to its data."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value | None:
        arguments = [
            context.make_array(type_)(context, builder, value).data if isinstance(type_, types.Array) else value
            for type_, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *arguments)

    return signature, generate


def address(b: ir.IRBuilder, data: ir.Value, index: ir.Value, lanes: int = LANES) -> ir.Value:
    return b.bitcast(b.gep(data, [index]), ir.VectorType(data.type.pointee, lanes).as_pointer())


def shuffle(b: ir.IRBuilder, x: ir.Value, y: ir.Value, picks: list[int]) -> ir.Value:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(picks))(picks))


def splat(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    first = b.insert_element(FLOATS(ir.Undefined), x, I32(0))
    return shuffle(b, first, first, [0] * LANES)


def fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.fmuladd.v{LANES}f32"), [x, y, z])


def maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def fold(b: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    while (count := x.type.count) > 1:
        lanes = list(range(count))
        x = combine(b, shuffle(b, x, x, lanes[: count // 2]), shuffle(b, x, x, lanes[count // 2 :]))
    return b.extract_element(x, I32(0))


def shrunk_e4m3(b: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """With a zero before its exponent, E4M3 is a float16 that is E4M3_SHRINKAGE times too small, subnormals too."""
    shorts = ir.VectorType(I16, stored.type.count)
    return to_float32(b, b.and_(b.shl(b.sext(stored, shorts), shorts(7)), shorts(~0x4000)), types.int16)


def to_float32(b: ir.IRBuilder, stored: ir.Value, dtype: Any) -> ir.Value:
    if dtype == types.float32:
        return stored
    ints, floats, shorts = (ir.VectorType(own, stored.type.count) for own in (I32, F32, I16))
    if dtype == types.uint8:
        return b.fmul(shrunk_e4m3(b, stored), floats(E4M3_SHRINKAGE))
    if dtype == types.int8:  # E5M2 is the upper half of a float16.
        return to_float32(b, b.shl(b.zext(stored, shorts), shorts(8)), types.int16)
    bits = b.zext(stored, ints)
    if dtype == types.uint16:  # A bfloat16 is the upper half of a float32.
        return b.bitcast(b.shl(bits, ints(16)), floats)
    if "+f16c" in FEATURES:
        return b.fpext(b.bitcast(stored, ir.VectorType(ir.HalfType(), stored.type.count)), floats)
    # By hand, because without F16C LLVM would call a routine that Numba does not link.
    magnitude = b.and_(bits, ints(0x7FFF))
    rebiased = b.fmul(b.bitcast(b.shl(magnitude, ints(13)), floats), floats(2.0 ** (127 - 15)))
    not_finite = b.select(b.icmp_signed(">=", magnitude, ints(0x7C00)), ints(0x7F800000), ints(0))
    sign = b.shl(b.xor(bits, magnitude), ints(16))
    return b.bitcast(b.or_(b.bitcast(rebiased, ints), b.or_(sign, not_finite)), floats)


def exp2(b: ir.IRBuilder, x: ir.Value, degree: int = 7) -> ir.Value:
    x = maximum(b, FLOATS(-127.0), x)
    # Floats of this size are whole numbers, so adding it rounds x and leaves x + 127 in the low bits.
    shifter = FLOATS(2.0**23 + 127)
    shifted = b.fadd(x, shifter)
    whole_power = b.bitcast(b.shl(b.bitcast(shifted, INTS), INTS(23)), FLOATS)
    fraction = b.fsub(x, b.fsub(shifted, shifter))
    series, *lower_terms = (FLOATS(math.log(2) ** n / math.factorial(n)) for n in range(degree, -1, -1))
    for term in lower_terms:
        series = fma(b, series, fraction, term)
    return b.fmul(series, whole_power)


def from_float32(b: ir.IRBuilder, x: ir.Value, dtype: Any) -> ir.Value:
    """Rounds a vector to the nearest of one of the STORAGE_DTYPES, and ties to even. FP8 stops at its largest."""
    if dtype == types.float32:
        return x
    count = x.type.count
    ints, shorts = ir.VectorType(I32, count), ir.VectorType(I16, count)
    bits, is_nan = b.bitcast(x, ints), b.fcmp_unordered("uno", x, x)

    def rounded(value: ir.Value, dropped: int) -> ir.Value:
        is_odd = b.and_(b.lshr(value, ints(dropped)), ints(1))
        return b.lshr(b.add(b.add(value, ints((1 << dropped - 1) - 1)), is_odd), ints(dropped))

    def shortened(size: ir.Value, digits: int, bias: int) -> ir.Value:
        normal = rounded(b.sub(size, ints(127 - bias << 23)), 23 - digits)
        # The last digit of this power of two is worth the least subnormal, so adding it does the rounding.
        power = 24 - bias - digits
        shifted = b.fadd(b.bitcast(size, x.type), x.type(2.0**power))
        subnormal = b.sub(b.bitcast(shifted, ints), ints(127 + power << 23))
        return b.select(b.icmp_signed("<", size, ints(128 - bias << 23)), subnormal, normal)

    if dtype == types.uint16:
        return b.trunc(b.select(is_nan, ints(0x7FC0), rounded(bits, 16)), shorts)
    magnitude = b.and_(bits, ints(0x7FFFFFFF))
    sign = b.lshr(b.xor(bits, magnitude), ints(32 - dtype.bitwidth))
    if dtype in _FP8:
        digits, bias, most = _FP8[dtype]
        limit = b.bitcast(x.type(most), ints)
        within = b.select(b.icmp_signed("<", magnitude, limit), magnitude, limit)
        return b.trunc(b.or_(shortened(within, digits, bias), sign), ir.VectorType(I8, count))
    half = b.select(b.icmp_signed("<", magnitude, ints(127 + 16 << 23)), shortened(magnitude, 10, 15), ints(0x7C00))
    return b.trunc(b.select(is_nan, ints(0x7E00), b.or_(half, sign)), shorts)


def prefetch(b: ir.IRBuilder, place: ir.Value, size_bytes: int, locality: int) -> None:
    """A line at a time. Any address is harmless."""
    place = b.bitcast(place, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [place.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
    for offset in range(0, size_bytes, 64):
        b.call(function, [b.gep(place, [I32(offset)]), I32(0), I32(locality), I32(1)])
