"""Attention's factors. A lane holds one float32, or two bfloat16 where the cache and the processor both have those.

`like` is the cache, whose type decides which. It is known when a kernel compiles.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from testbed.kernels.cpu import emit
from testbed.kernels.cpu.emit import FLOATS, LANES, Intrinsic
from testbed.kernels.cpu.simd import VECTOR
from testbed.kernels.cpu.tiles import add_paired, is_paired_for


@intrinsic
def per_lane(_: Any, like: Any) -> Intrinsic:
    return emit.lower(types.intp(like), lambda b, data: ir.IntType(64)(1 + is_paired_for(like)))


@intrinsic
def along(_: Any, cache: Any, index: Any) -> Intrinsic:
    """As many neighbours as a vector holds."""

    def build(b: ir.IRBuilder, data: ir.Value, at: ir.Value) -> ir.Value:
        stored = b.load(emit.address(b, data, at, LANES * (1 + is_paired_for(cache))), align=1)
        return b.bitcast(stored, FLOATS) if is_paired_for(cache) else emit.to_float32(b, stored, cache.dtype)

    return emit.lower(VECTOR(cache, types.intp), build)


@intrinsic
def across(_: Any, cache: Any, index: Any, partner: Any) -> Intrinsic:
    """LANES elements, each beside its like from `partner` on if a lane holds two."""

    def build(b: ir.IRBuilder, data: ir.Value, *places: ir.Value) -> ir.Value:
        first, second = (b.load(emit.address(b, data, at), align=1) for at in places)
        if not is_paired_for(cache):
            return emit.to_float32(b, first, cache.dtype)
        return b.bitcast(emit.shuffle(b, first, second, [n // 2 + n % 2 * LANES for n in range(2 * LANES)]), FLOATS)

    return emit.lower(VECTOR(cache, types.intp, types.intp), build)


@intrinsic
def store(_: Any, array: Any, start: Any, index: Any, vector: Any, like: Any) -> Intrinsic:
    """As the factors from `index` on, of those that begin at `start` in a float32 array."""

    def build(b: ir.IRBuilder, data: ir.Value, first: ir.Value, at: ir.Value, x: ir.Value, _: ir.Value) -> None:
        x = emit.from_float32(b, x, like.dtype) if is_paired_for(like) else x
        factors = b.bitcast(b.gep(data, [first]), x.type.element.as_pointer())
        b.store(x, emit.address(b, factors, at), align=2)

    return emit.lower(types.void(array, types.intp, types.intp, VECTOR, like), build)


@intrinsic
def exp2(_: Any, vector: Any, like: Any) -> Intrinsic:
    """`simd.exp2`. Where the result will be rounded to bfloat16, it is only some thirty times finer than that."""
    return emit.lower(
        VECTOR(VECTOR, like), lambda b, x, _: emit.exp2(b, x, 4) if is_paired_for(like) else emit.exp2(b, x)
    )


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, sums: Any, like: Any) -> Intrinsic:
    def build(b: ir.IRBuilder, first: ir.Value, second: ir.Value, total: ir.Value, _: ir.Value) -> ir.Value:
        return add_paired(b, total, first, second) if is_paired_for(like) else emit.fma(b, first, second, total)

    return emit.lower(VECTOR(VECTOR, VECTOR, VECTOR, like), build)
