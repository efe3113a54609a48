"""FP8 by integer arithmetic, which every GPU has. A uint8 holds E4M3 and an int8 E5M2. Other types are only cast."""

import triton
import triton.language as tl


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts what a cache or a matrix holds to `dtype`."""
    if stored.dtype == tl.uint8:
        # With a zero before its exponent, E4M3 is a float16 that is 256 times too small, subnormals included.
        bits = stored.to(tl.uint16)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.float16, bitcast=True)
        values = (half * 256.0).to(dtype)
    elif stored.dtype == tl.int8:
        values = (stored.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(dtype)
    else:
        values = stored.to(dtype)
    return values


@triton.jit
def _to_fp8_bits(
    values: tl.tensor, MANTISSA_BITS: tl.constexpr, BIAS: tl.constexpr, MAX_VALUE: tl.constexpr
) -> tl.tensor:
    """Returns the bits of the nearest FP8 value, with ties to even. What is too large becomes `MAX_VALUE`."""
    magnitude = tl.minimum(tl.abs(values), MAX_VALUE)
    bits = magnitude.to(tl.int32, bitcast=True) - ((127 - BIAS) << 23)
    DROPPED: tl.constexpr = 23 - MANTISSA_BITS
    # Adding just under half of the last digit that is kept, and one more if that digit is odd, rounds ties to even.
    normal = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    # The last digit of this power of two is worth the least subnormal, so adding it does the rounding.
    POWER: tl.constexpr = 24 - BIAS - MANTISSA_BITS
    subnormal = (magnitude + 2.0**POWER).to(tl.int32, bitcast=True) - ((127 + POWER) << 23)
    unsigned = tl.where(bits < (1 << 23), subnormal, normal)
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return unsigned | sign


@triton.jit
def store_narrowed(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores values, rounded to the format that the target's type stands for."""
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, _to_fp8_bits(values.to(tl.float32), 3, 7, 448.0).to(tl.uint8), mask)
    elif target.dtype.element_ty == tl.int8:
        tl.store(target, _to_fp8_bits(values.to(tl.float32), 2, 15, 57344.0).to(tl.int8), mask)
    else:
        tl.store(target, values.to(target.dtype.element_ty), mask)
