"""The LLVM IR that the intrinsics are built from. Each function takes the IR builder, `b`, first.

An *intrinsic* is a function that Numba code calls and that is written here in IR. Its Python body runs while a kernel
compiles, and gets the arguments' types in place of their values.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen


def _cpu_features() -> list[str]:
    """Returns the features of the processor that Numba compiles for, such as "+avx2"."""
    features = numba.config.CPU_FEATURES
    if features is None:
        features = codegen.get_host_cpu_features()
    return features.split(",")


class _FloatFormat(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    max_value: float


FEATURES = _cpu_features()
LANES = 32 if "+avx512f" in FEATURES else 16
"""The floats in a vector: two registers' worth, so that four vectors of sums keep both multipliers busy and still do
not spill."""

STORAGE_DTYPES = {torch.float32: torch.float32, torch.bfloat16: torch.uint16, torch.float16: torch.int16}
"""Numba has no 16-bit floats. They travel as integers, whose signedness tells the format. So does FP8."""
_BFLOAT16 = types.uint16
_FLOAT16 = types.int16
_E4M3 = types.uint8
_E5M2 = types.int8
_FP8_FORMATS = {_E4M3: _FloatFormat(3, 7, 448.0), _E5M2: _FloatFormat(2, 15, 57344.0)}
E4M3_SHRINKAGE = 256.0

# LLVM's localities for a prefetch. What is read once pushes nothing else out.
READ_ONCE = 0
L2_CACHE = 2
L1_CACHE = 3
_CACHE_LINE_BYTES = 64

F32 = ir.FloatType()
I32 = ir.IntType(32)
I16 = ir.IntType(16)
I8 = ir.IntType(8)
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)

# What an intrinsic returns to Numba: its signature, and the function that generates its code.
Intrinsic = tuple[Any, Callable[..., ir.Value | None]]


def lower(signature: Any, build: Callable[..., ir.Value | None]) -> Intrinsic:
    """Makes an intrinsic whose code `build(b, *arguments)` emits. That gets each array as a pointer to its data."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value | None:
        arguments = []
        for type_, value in zip(signature.args, values, strict=True):
            if isinstance(type_, types.Array):
                arguments.append(context.make_array(type_)(context, b, value).data)
            else:
                arguments.append(value)
        return build(b, *arguments)

    return signature, generate


def address(b: ir.IRBuilder, data: ir.Value, index: ir.Value, lanes: int = LANES) -> ir.Value:
    """Returns a pointer to the vector of so many lanes that begins at `data[index]`."""
    return b.bitcast(b.gep(data, [index]), ir.VectorType(data.type.pointee, lanes).as_pointer())


def shuffle(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Returns a vector of the given lanes, which count through `x` and then `y`."""
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(list(lanes)))


def splat(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Returns a vector with `x` in every lane."""
    first = b.insert_element(FLOATS(ir.Undefined), x, I32(0))
    return shuffle(b, first, first, [0] * LANES)


def fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """Returns `x * y + z`."""
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return b.call(cgutils.get_or_insert_function(b.module, signature, f"llvm.fmuladd.v{LANES}f32"), [x, y, z])


def maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def reduce(b: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Combines a vector's lanes into one value, a half with a half."""
    while x.type.count > 1:
        half = x.type.count // 2
        x = combine(b, shuffle(b, x, x, range(half)), shuffle(b, x, x, range(half, 2 * half)))
    return b.extract_element(x, I32(0))


def exp2(b: ir.IRBuilder, x: ir.Value, degree: int = 7) -> ir.Value:
    """Returns `2 ** x`: the nearest whole power, times a Taylor series of that degree for the rest."""
    x = maximum(b, FLOATS(-127.0), x)
    # Floats of this size are whole numbers, so adding it rounds x and leaves x + 127 in the low bits.
    shifter = FLOATS(2.0**23 + 127)
    shifted = b.fadd(x, shifter)
    whole_power = b.bitcast(b.shl(b.bitcast(shifted, INTS), INTS(23)), FLOATS)
    fraction = b.fsub(x, b.fsub(shifted, shifter))
    coefficients = [FLOATS(math.log(2) ** n / math.factorial(n)) for n in range(degree + 1)]
    series = coefficients.pop()
    for coefficient in reversed(coefficients):
        series = fma(b, series, fraction, coefficient)
    return b.fmul(series, whole_power)


def prefetch(b: ir.IRBuilder, pointer: ir.Value, size_bytes: int, locality: int) -> None:
    """Prefetches so many bytes, a cache line at a time. Any address is harmless."""
    pointer = b.bitcast(pointer, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
    for offset in range(0, size_bytes, _CACHE_LINE_BYTES):
        b.call(function, [b.gep(pointer, [I32(offset)]), I32(0), I32(locality), I32(1)])


def shrunk_e4m3(b: ir.IRBuilder, stored: ir.Value) -> ir.Value:
    """Widens E4M3 to float32 that is E4M3_SHRINKAGE times too small.

    With a zero before its exponent, E4M3 is a float16 of that size, subnormals too.
    """
    shorts = ir.VectorType(I16, stored.type.count)
    return to_float32(b, b.and_(b.shl(b.sext(stored, shorts), shorts(7)), shorts(~0x4000)), _FLOAT16)


def to_float32(b: ir.IRBuilder, stored: ir.Value, dtype: Any) -> ir.Value:
    """Widens a vector of FP8, or of one of the STORAGE_DTYPES, exactly."""
    if dtype == types.float32:
        return stored
    count = stored.type.count
    ints = ir.VectorType(I32, count)
    floats = ir.VectorType(F32, count)
    shorts = ir.VectorType(I16, count)
    if dtype == _E4M3:
        return b.fmul(shrunk_e4m3(b, stored), floats(E4M3_SHRINKAGE))
    if dtype == _E5M2:  # It is the upper half of a float16.
        return to_float32(b, b.shl(b.zext(stored, shorts), shorts(8)), _FLOAT16)
    bits = b.zext(stored, ints)
    if dtype == _BFLOAT16:  # It is the upper half of a float32.
        return b.bitcast(b.shl(bits, ints(16)), floats)
    if "+f16c" in FEATURES:
        return b.fpext(b.bitcast(stored, ir.VectorType(ir.HalfType(), count)), floats)
    # By hand, because without F16C LLVM would call a routine that Numba does not link.
    magnitude = b.and_(bits, ints(0x7FFF))
    rebiased = b.fmul(b.bitcast(b.shl(magnitude, ints(13)), floats), floats(2.0 ** (127 - 15)))
    not_finite = b.select(b.icmp_signed(">=", magnitude, ints(0x7C00)), ints(0x7F800000), ints(0))
    sign = b.shl(b.xor(bits, magnitude), ints(16))
    return b.bitcast(b.or_(b.bitcast(rebiased, ints), b.or_(sign, not_finite)), floats)


def from_float32(b: ir.IRBuilder, x: ir.Value, dtype: Any) -> ir.Value:
    """Rounds a vector to FP8 or one of the STORAGE_DTYPES, with ties to even. FP8 stops at its largest value."""
    if dtype == types.float32:
        return x
    count = x.type.count
    ints = ir.VectorType(I32, count)
    shorts = ir.VectorType(I16, count)
    bits = b.bitcast(x, ints)
    is_nan = b.fcmp_unordered("uno", x, x)
    if dtype == _BFLOAT16:
        return b.trunc(b.select(is_nan, ints(0x7FC0), _drop_bits(b, bits, 16)), shorts)

    magnitude = b.and_(bits, ints(0x7FFFFFFF))
    sign = b.lshr(b.xor(bits, magnitude), ints(32 - dtype.bitwidth))
    if dtype in _FP8_FORMATS:
        mantissa_bits, exponent_bias, max_value = _FP8_FORMATS[dtype]
        limit = b.bitcast(x.type(max_value), ints)
        clamped = b.select(b.icmp_signed("<", magnitude, limit), magnitude, limit)
        narrowed = _narrow_magnitude(b, clamped, mantissa_bits, exponent_bias)
        return b.trunc(b.or_(narrowed, sign), ir.VectorType(I8, count))
    # In float16, what is 2 ** 16 or more becomes infinite.
    is_in_range = b.icmp_signed("<", magnitude, ints((127 + 16) << 23))
    half = b.select(is_in_range, _narrow_magnitude(b, magnitude, 10, 15), ints(0x7C00))
    return b.trunc(b.select(is_nan, ints(0x7E00), b.or_(half, sign)), shorts)


def _drop_bits(b: ir.IRBuilder, value: ir.Value, count: int) -> ir.Value:
    """Shifts right by so many bits, rounding to the nearest and ties to even."""
    ints = value.type
    is_odd = b.and_(b.lshr(value, ints(count)), ints(1))
    just_under_half = ints((1 << (count - 1)) - 1)
    return b.lshr(b.add(b.add(value, just_under_half), is_odd), ints(count))


def _narrow_magnitude(b: ir.IRBuilder, magnitude: ir.Value, mantissa_bits: int, exponent_bias: int) -> ir.Value:
    """Takes the bits of a float32 with no sign, and returns those of the nearest value in a narrower format."""
    ints = magnitude.type
    floats = ir.VectorType(F32, ints.count)
    normal = _drop_bits(b, b.sub(magnitude, ints((127 - exponent_bias) << 23)), 23 - mantissa_bits)
    # The last digit of this power of two is worth the least subnormal, so adding it does the rounding.
    power = 24 - exponent_bias - mantissa_bits
    shifted = b.fadd(b.bitcast(magnitude, floats), floats(2.0**power))
    subnormal = b.sub(b.bitcast(shifted, ints), ints((127 + power) << 23))
    is_subnormal = b.icmp_signed("<", magnitude, ints((128 - exponent_bias) << 23))
    return b.select(is_subnormal, subnormal, normal)
