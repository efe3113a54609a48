"""The inner loop of a matrix product: a few rows of the input against one panel of the weights, summed in registers.

A *panel* holds LANES outputs, as `[inputs / 2, 2 * LANES]`. In bfloat16 each output's two weights are neighbours,
which is what AVX-512 BF16 multiplies, and which a shift and a mask take apart elsewhere. In other types the
weights of the first input come before those of the second. `codes.py` widens quantised weights.
"""

from itertools import chain
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from testbed.kernels.cpu import codes, emit
from testbed.kernels.cpu.emit import FEATURES, FLOATS, I32, INTS, LANES, Intrinsic

MAX_ROWS = 12 if LANES == 32 else 6
"""Their sums take three quarters of the registers."""
# Only AMD's processors have SSE4a.
_IS_AMD = "+sse4a" in FEATURES
MAX_PANELS = 1 if _IS_AMD else 5
"""Intel's cores read memory faster from several places at once, so there a tile of few rows takes several panels."""
SHAPES = [
    (rows, panels)
    for panels in range(1, MAX_PANELS + 1)
    for rows in range(1, MAX_ROWS // panels + 1)
    if panels == 1 or rows <= 2
]
_STRIDED_ROWS = (8 if LANES == 32 else 4, 1)

binding.initialize_native_asmparser()


def is_paired_for(array: types.Array) -> bool:
    return "+avx512bf16" in FEATURES and array.dtype == types.uint16


def _instruction(b: ir.IRBuilder, name: str, sums: ir.Value, weights: ir.Value, factor: ir.Value) -> ir.Value:
    """Adds a product to the sums, one register at a time.

    Left to itself, LLVM loads all the factors of a tile first, and then has no registers left for the sums.
    It keeps assembly and volatile loads in their order.
    """
    half = ir.VectorType(emit.F32, LANES // 2)
    kind, register = ir.FunctionType(half, [half] * 3), "v" if LANES == 32 else "x"
    halves = []
    for lanes in (list(range(LANES // 2)), list(range(LANES // 2, LANES))):
        operands = [emit.shuffle(b, own, own, lanes) for own in (weights, factor, sums)]
        halves.append(b.asm(kind, f"{name} $2, $1, $0", f"={register},{register},{register},0", operands, True))
    return emit.shuffle(b, halves[0], halves[1], list(range(LANES)))


class _VolatileLoad(ir.LoadInstr):
    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


def _factor(b: ir.IRBuilder, column: ir.Value, index: int) -> ir.Value:
    """Four bytes in every lane."""
    load = b.load(b.gep(column, [I32(index)]))
    load.__class__ = _VolatileLoad
    return emit.splat(b, load)


def _multiply_add(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, factor: ir.Value) -> ir.Value:
    return (
        _instruction(b, "vfmadd231ps", sums, weights, factor)
        if "+fma" in FEATURES
        else emit.fma(b, weights, factor, sums)
    )


def add_paired(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, factor: ir.Value) -> ir.Value:
    return _instruction(b, "vdpbf16ps", sums, weights, factor)


def _weights(b: ir.IRBuilder, place: ir.Value, dtype: Any, second: bool) -> ir.Value:
    """Those of one of a pair of inputs, in float32."""
    if dtype in codes.DTYPES:
        return codes.floats(b, place, dtype, second)
    if dtype != types.uint16:
        return emit.to_float32(b, b.load(emit.address(b, place, I32(LANES * second)), align=2), dtype)
    pairs = b.load(b.bitcast(place, INTS.as_pointer()), align=2)
    return b.bitcast(b.and_(pairs, INTS(-1 << 16)) if second else b.shl(pairs, INTS(16)), FLOATS)


def _add_pair(
    b: ir.IRBuilder, totals: list[ir.Value], place: ir.Value, column: ir.Value, dtype: Any, is_paired: bool
) -> None:
    """Adds what two inputs give to each row's total."""
    if is_paired:
        is_plain = dtype == types.uint16
        both = b.load(b.bitcast(place, FLOATS.as_pointer()), align=2) if is_plain else codes.pairs(b, place, dtype)
        for row, total in enumerate(totals):
            b.store(add_paired(b, b.load(total), both, _factor(b, column, row)), total)
    for second in () if is_paired else (False, True):
        own = _weights(b, place, dtype, second)
        for row, total in enumerate(totals):
            b.store(_multiply_add(b, b.load(total), own, _factor(b, column, 2 * row + second)), total)


@intrinsic
def multiply_tile(
    _: Any,
    sums: Any,
    x: Any,
    x_at: Any,
    rows: Any,
    weights: Any,
    first: Any,
    panels: Any,
    pairs: Any,
    first_pair: Any,
    end_pair: Any,
    ahead: Any,
    ahead_step: Any,
) -> Intrinsic:
    """Sets `sums[:panels, :rows]`, of LANES each, for the panels from `first` on. `rows` and `panels` are in SHAPES.

    From `x_at` on, `x` is `[pairs, rows]`, of two float32 or two bfloat16. Those from `first_pair` up to `end_pair`
    are summed. With one panel, or quantised ones, it meanwhile fetches the weights that lie `ahead` of each one's
    start, `ahead_step` of them for each pair.
    """
    is_paired, item_bytes = x.dtype == types.uint32, weights.dtype.bitwidth // 8
    width = codes.pair_width(weights.dtype)

    def build_for(
        b: ir.IRBuilder, count: int, out: ir.Value, inputs: ir.Value, starts: list[ir.Value], *rest: ir.Value
    ) -> None:
        low, high, distance, step = rest
        whole = low.type
        totals = [[cgutils.alloca_once_value(b, FLOATS(0.0)) for _ in range(count)] for _ in starts]
        with cgutils.for_range(b, high, start=low) as loop:
            column = b.bitcast(b.gep(inputs, [b.mul(loop.index, whole(count))]), emit.F32.as_pointer())
            for start in starts if len(starts) == 1 or weights.dtype in codes.DTYPES else ():
                later = b.gep(start, [b.add(distance, b.mul(loop.index, step))])
                emit.prefetch(
                    b, later, width * item_bytes, emit.READ_ONCE if _IS_AMD and count <= 2 else emit.SECOND_CACHE
                )
            for start, of_panel in zip(starts, totals, strict=True):
                place = b.gep(start, [b.mul(loop.index, whole(width))])
                _add_pair(b, of_panel, place, column, weights.dtype, is_paired)
        for index, total in enumerate(chain(*totals)):
            b.store(b.load(total), emit.address(b, out, whole(index * LANES)), align=4)

    def build(b: ir.IRBuilder, out: ir.Value, data: ir.Value, at: ir.Value, count: ir.Value, *rest: ir.Value) -> None:
        matrix, panel, streams, depth, *others = rest
        whole = depth.type
        for shape in SHAPES:
            matches = (
                b.icmp_signed("==", given, whole(own)) for given, own in zip((count, streams), shape, strict=True)
            )
            with b.if_then(b.and_(*matches)):
                offsets = (b.mul(b.add(panel, whole(own)), b.mul(depth, whole(width))) for own in range(shape[1]))
                starts = [b.gep(matrix, [offset]) for offset in offsets]
                build_for(b, shape[0], out, b.gep(data, [at]), starts, *others)

    return emit.lower(types.void(sums, x, *[types.intp] * 2, weights, *[types.intp] * 7), build)


@intrinsic
def multiply_strided(
    _: Any,
    sums: Any,
    sums_at: Any,
    kept: Any,
    rows: Any,
    x: Any,
    row_step: Any,
    depth_step: Any,
    panel: Any,
    panel_at: Any,
    depth: Any,
    like: Any,
) -> Intrinsic:
    """`sums[row] += x[row * row_step + k * depth_step] * panel[k]` for each k, with LANES to a row.

    The sums are first multiplied by the vector `kept`, or with None start from zero.
    All are float32, but `x` and `panel` are factors for a cache `like` that, as `pairing.py` has them.
    """
    add = add_paired if is_paired_for(like) else _multiply_add

    def build(
        b: ir.IRBuilder, out: ir.Value, out_at: ir.Value, share: ir.Value, count: ir.Value, *rest: ir.Value
    ) -> None:
        data, row_stride, k_stride, matrix, matrix_at, k_count, _ = rest
        whole, done = count.type, count.type(0)
        for size in _STRIDED_ROWS:
            end = b.sub(count, b.srem(b.sub(count, done), whole(size)))
            with cgutils.for_range_slice(b, done, end, whole(size)) as (first, _):
                own = [b.add(first, whole(row)) for row in range(size)]
                places = [emit.address(b, out, b.add(out_at, b.mul(row, whole(LANES)))) for row in own]
                starts = (FLOATS(0.0) if kept == types.none else b.fmul(b.load(at, align=4), share) for at in places)
                totals = [cgutils.alloca_once_value(b, start) for start in starts]
                with cgutils.for_range(b, k_count) as loop:
                    shared = b.load(emit.address(b, matrix, b.add(matrix_at, b.mul(loop.index, whole(LANES)))), align=4)
                    column = b.gep(data, [b.mul(loop.index, k_stride)])
                    for row, total in zip(own, totals, strict=True):
                        factor = _factor(b, b.gep(column, [b.mul(row, row_stride)]), 0)
                        b.store(add(b, b.load(total), shared, factor), total)
                for place, total in zip(places, totals, strict=True):
                    b.store(b.load(total), place, align=4)
            done = end

    two = [types.intp] * 2
    return emit.lower(types.void(sums, types.intp, kept, types.intp, x, *two, panel, *two, like), build)
