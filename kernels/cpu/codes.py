"""Widens a panel's quantised weights in registers. Every code is exact in bfloat16, and the scales come afterwards.

`tiles.py` says what a panel is. With 8 bits, the codes of a pair's first input come before those of its second.
With 4, a byte holds one output's two.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from testbed.kernels.cpu import emit
from testbed.kernels.cpu.emit import FLOATS, I8, I16, I32, INTS, LANES, Intrinsic

# The types that hold each format, as in `quantization.WEIGHT_DTYPES`.
_INT8 = types.int8
_FP8 = types.uint8
_INT4 = types.int32
DTYPES = (_INT8, _FP8, _INT4)
_REGISTER = ir.VectorType(I16, 32)
# The bfloat16 of each 4-bit code. A look-up reads five bits, so the table comes twice.
_INT4_VALUES = (np.arange(-8, 8, dtype=np.float32).view(np.int32) >> 16).tolist() * 2


def pair_width(dtype: Any) -> int:
    """Returns how many elements of a panel belong to a pair of inputs, whether or not it is quantised."""
    if dtype == _INT4:
        return LANES // 4
    return 2 * LANES


@intrinsic
def gain(_: Any, weights: Any) -> Intrinsic:
    """Returns what a sum must be multiplied by beside its scale. Leaving it out of each weight saves an instruction."""
    factor = emit.E4M3_SHRINKAGE if weights.dtype == _FP8 else 1.0
    return emit.lower(types.float32(weights), lambda b, data: emit.F32(factor))


def _load_bytes(b: ir.IRBuilder, pointer: ir.Value, offset: int = 0) -> ir.Value:
    return b.load(emit.address(b, b.bitcast(pointer, I8.as_pointer()), I32(offset)), align=1)


def load_floats(b: ir.IRBuilder, pointer: ir.Value, dtype: Any, which: int) -> ir.Value:
    """Loads the codes of a pair's first input (`which` is 0) or its second (1), as float32."""
    if dtype == _INT4:
        both = b.zext(_load_bytes(b, pointer), INTS)
        nibbles = b.lshr(both, INTS(4)) if which else b.and_(both, INTS(15))
        return b.sitofp(b.sub(nibbles, INTS(8)), FLOATS)
    stored = _load_bytes(b, pointer, which * LANES)
    if dtype == _INT8:
        return b.sitofp(stored, FLOATS)
    return emit.shrunk_e4m3(b, stored)


def load_pairs(b: ir.IRBuilder, pointer: ir.Value, dtype: Any) -> ir.Value:
    """Loads the codes of both inputs, as two bfloat16 in each lane. This is for AVX-512 only."""
    if dtype != _INT4:
        first = b.bitcast(load_floats(b, pointer, dtype, 0), INTS)
        second = b.bitcast(load_floats(b, pointer, dtype, 1), INTS)
        return b.bitcast(b.or_(b.lshr(first, INTS(16)), second), FLOATS)
    # Put each nibble at the bottom of 16 bits of its own, and look up its value there.
    both = b.zext(_load_bytes(b, pointer), INTS)
    indices = b.bitcast(b.or_(both, b.shl(both, INTS(12))), ir.VectorType(I16, 2 * LANES))
    signature = ir.FunctionType(_REGISTER, [_REGISTER, _REGISTER])
    look_up = cgutils.get_or_insert_function(b.module, signature, "llvm.x86.avx512.permvar.hi.512")
    low = b.call(look_up, [_REGISTER(_INT4_VALUES), emit.shuffle(b, indices, indices, range(LANES))])
    high = b.call(look_up, [_REGISTER(_INT4_VALUES), emit.shuffle(b, indices, indices, range(LANES, 2 * LANES))])
    return b.bitcast(emit.shuffle(b, low, high, range(2 * LANES)), FLOATS)
