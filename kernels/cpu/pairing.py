"""Loads, stores and multiplies the factors of attention's products.

A lane holds one float32 factor, or a *pair* of bfloat16 if the cache has that type and the processor multiplies
such pairs (AVX-512 BF16). Every intrinsic here takes the cache, whose type decides which when a kernel compiles.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from testbed.kernels.cpu import emit
from testbed.kernels.cpu.emit import FLOATS, LANES, Intrinsic
from testbed.kernels.cpu.simd import VECTOR
from testbed.kernels.cpu.tiles import add_paired, is_paired_for

# Of the series for a weight that will be rounded to bfloat16. It is still some thirty times finer than that.
_PAIRED_EXP2_DEGREE = 4


@intrinsic
def per_lane(_: Any, cache: Any) -> Intrinsic:
    """Returns how many factors a lane holds."""
    count = 2 if is_paired_for(cache) else 1
    return emit.lower(types.intp(cache), lambda b, data: ir.IntType(64)(count))


@intrinsic
def load_along(_: Any, cache: Any, index: Any) -> Intrinsic:
    """Loads as many neighbouring elements as a vector holds."""

    def build(b: ir.IRBuilder, data: ir.Value, index: ir.Value) -> ir.Value:
        if is_paired_for(cache):
            return b.bitcast(b.load(emit.address(b, data, index, 2 * LANES), align=1), FLOATS)
        return emit.to_float32(b, b.load(emit.address(b, data, index), align=1), cache.dtype)

    return emit.lower(VECTOR(cache, types.intp), build)


@intrinsic
def load_across(_: Any, cache: Any, index: Any, partner: Any) -> Intrinsic:
    """Loads LANES elements from `index` on. If a lane holds a pair, its second comes from `partner` on."""

    def build(b: ir.IRBuilder, data: ir.Value, index: ir.Value, partner: ir.Value) -> ir.Value:
        first = b.load(emit.address(b, data, index), align=1)
        if not is_paired_for(cache):
            return emit.to_float32(b, first, cache.dtype)
        second = b.load(emit.address(b, data, partner), align=1)
        interleaved = [n // 2 + n % 2 * LANES for n in range(2 * LANES)]
        return b.bitcast(emit.shuffle(b, first, second, interleaved), FLOATS)

    return emit.lower(VECTOR(cache, types.intp, types.intp), build)


@intrinsic
def store(_: Any, array: Any, start: Any, index: Any, vector: Any, cache: Any) -> Intrinsic:
    """Stores a vector as factors. They begin at `start` in a float32 array, and `index` counts factors from there."""

    def build(b: ir.IRBuilder, data: ir.Value, start: ir.Value, index: ir.Value, x: ir.Value, _: ir.Value) -> None:
        if is_paired_for(cache):
            x = emit.from_float32(b, x, cache.dtype)
        factors = b.bitcast(b.gep(data, [start]), x.type.element.as_pointer())
        b.store(x, emit.address(b, factors, index), align=2)

    return emit.lower(types.void(array, types.intp, types.intp, VECTOR, cache), build)


@intrinsic
def exp2(_: Any, vector: Any, cache: Any) -> Intrinsic:
    """Returns `simd.exp2`, less exactly where the result will be rounded to bfloat16."""

    def build(b: ir.IRBuilder, x: ir.Value, _: ir.Value) -> ir.Value:
        if is_paired_for(cache):
            return emit.exp2(b, x, _PAIRED_EXP2_DEGREE)
        return emit.exp2(b, x)

    return emit.lower(VECTOR(VECTOR, cache), build)


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, sums: Any, cache: Any) -> Intrinsic:
    """Returns `x * y + sums`. A lane that holds a pair adds both of its products."""

    def build(b: ir.IRBuilder, x: ir.Value, y: ir.Value, sums: ir.Value, _: ir.Value) -> ir.Value:
        if is_paired_for(cache):
            return add_paired(b, sums, x, y)
        return emit.fma(b, x, y, sums)

    return emit.lower(VECTOR(VECTOR, VECTOR, VECTOR, cache), build)
