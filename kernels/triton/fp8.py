"""FP8 by integer arithmetic, which every GPU has. A uint8 holds E4M3 and an int8 E5M2. Other types are only cast."""

import triton
import triton.language as tl


@triton.jit
def widened(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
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
def _rounded(values: tl.tensor, DIGITS: tl.constexpr, BIAS: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """The bits of the nearest float that has so many binary `DIGITS` after its point, with ties to even."""
    size = tl.minimum(tl.abs(values), MOST)
    bits = size.to(tl.int32, bitcast=True) - ((127 - BIAS) << 23)
    normal = (bits + ((1 << (22 - DIGITS)) - 1) + ((bits >> (23 - DIGITS)) & 1)) >> (23 - DIGITS)
    # The last digit of this power of two is worth the least subnormal, so adding it does the rounding.
    POWER: tl.constexpr = 24 - BIAS - DIGITS
    subnormal = (size + 2.0**POWER).to(tl.int32, bitcast=True) - ((127 + POWER) << 23)
    return tl.where(bits < (1 << 23), subnormal, normal) | ((values.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def store_narrowed(target: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if target.dtype.element_ty == tl.uint8:
        tl.store(target, _rounded(values.to(tl.float32), 3, 7, 448.0).to(tl.uint8), mask)
    elif target.dtype.element_ty == tl.int8:
        tl.store(target, _rounded(values.to(tl.float32), 2, 15, 57344.0).to(tl.int8), mask)
    else:
        tl.store(target, values.to(target.dtype.element_ty), mask)
