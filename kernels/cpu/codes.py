"""Widens a panel's quantised weights in registers. Every code is exact in bfloat16, and the scales come afterwards.

With 8 bits, the codes of a pair's first input come before those of its second. With 4, a byte holds one output's two.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from testbed.kernels.cpu import emit
from testbed.kernels.cpu.emit import FLOATS, I8, I16, I32, INTS, LANES, Intrinsic

_INT8, _FP8, _NIBBLES = DTYPES = (types.int8, types.uint8, types.int32)
_REGISTER = ir.VectorType(I16, 32)
# The bfloat16 of each nibble. A look-up reads five bits, so the table comes twice.
_NIBBLE_VALUES = (np.arange(-8, 8, dtype=np.float32).view(np.int32) >> 16).tolist() * 2


def pair_width(dtype: Any) -> int:
    """How many elements of a panel belong to a pair of inputs, whether or not it is quantised."""
    return LANES // 4 if dtype == _NIBBLES else 2 * LANES


@intrinsic
def gain(_: Any, weights: Any) -> Intrinsic:
    """What a sum is multiplied by beside its scale. Leaving that out of each weight saves an instruction."""
    factor = emit.E4M3_SHRINKAGE if weights.dtype == _FP8 else 1.0
    return emit.lower(types.float32(weights), lambda b, data: emit.F32(factor))


def _bytes(b: ir.IRBuilder, place: ir.Value, first: int = 0) -> ir.Value:
    return b.load(emit.address(b, b.bitcast(place, I8.as_pointer()), I32(first)), align=1)


def floats(b: ir.IRBuilder, place: ir.Value, dtype: Any, second: bool) -> ir.Value:
    """The codes of one of a pair of inputs."""
    if dtype == _NIBBLES:
        both = b.zext(_bytes(b, place), INTS)
        return b.sitofp(b.sub(b.lshr(both, INTS(4)) if second else b.and_(both, INTS(15)), INTS(8)), FLOATS)
    stored = _bytes(b, place, LANES * second)
    return b.sitofp(stored, FLOATS) if dtype == _INT8 else emit.shrunk_e4m3(b, stored)


def pairs(b: ir.IRBuilder, place: ir.Value, dtype: Any) -> ir.Value:
    """The codes of both inputs, as two bfloat16 in each lane. This is for AVX-512 only."""
    if dtype != _NIBBLES:
        first, second = (b.bitcast(floats(b, place, dtype, own), INTS) for own in (False, True))
        return b.bitcast(b.or_(b.lshr(first, INTS(16)), second), FLOATS)
    both = b.zext(_bytes(b, place), INTS)
    indices = b.bitcast(b.or_(both, b.shl(both, INTS(12))), ir.VectorType(I16, 2 * LANES))
    kind = ir.FunctionType(_REGISTER, [_REGISTER] * 2)
    look_up = cgutils.get_or_insert_function(b.module, kind, "llvm.x86.avx512.permvar.hi.512")
    low, high = (
        b.call(look_up, [_REGISTER(_NIBBLE_VALUES), emit.shuffle(b, indices, indices, list(range(at, at + LANES)))])
        for at in (0, LANES)
    )
    return b.bitcast(emit.shuffle(b, low, high, list(range(2 * LANES))), FLOATS)
