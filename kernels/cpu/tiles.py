"""The inner loop of a matrix product: a few rows of the input against one panel of the weights, summed in registers.

A *panel* is the weights of LANES outputs, one for each lane of a vector, and a *tile* is up to MAX_ROWS rows of the
input. The loop keeps one vector of sums for each row. For each input it loads the panel's vector of weights once, and
adds it to every row's sums, times that row's input.

Inputs are taken in *pairs*, so a panel is `[inputs / 2, 2 * LANES]`. In bfloat16 each output's two weights are
neighbours, which is what AVX-512 BF16 multiplies, and which a shift and a mask take apart elsewhere. In other types the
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

_HAS_AVX512 = "+avx512f" in FEATURES
# Only AMD's processors have SSE4a.
_IS_AMD = "+sse4a" in FEATURES
MAX_ROWS = 12 if _HAS_AVX512 else 6
"""The rows in a tile. Their sums take three quarters of the registers."""
FEW_ROWS = 2
"""With no more rows than this, a product is bound by reading the weights."""
MAX_PANELS = 1 if _IS_AMD and _HAS_AVX512 else 5
"""A tile of few rows takes several panels, since most cores read memory faster from several places at once. AMD's
with AVX-512 do not."""
TRANSPOSES_TILES = _HAS_AVX512
"""Whether a tile's inputs are `[pairs, rows]`. Six rows are read where they lie, but twelve would need more
addresses than there are registers."""
# `multiply_strided` takes this many rows at a time, and then any that are left one by one.
_STRIDED_ROWS = 8 if _HAS_AVX512 else 4

# The products below are inline assembly.
binding.initialize_native_asmparser()


def is_paired_for(array: types.Array) -> bool:
    """Returns whether the processor multiplies this array's elements in pairs, as bfloat16."""
    return "+avx512bf16" in FEATURES and array.dtype == types.uint16


def _tile_shapes() -> list[tuple[int, int]]:
    """Returns the numbers of rows and panels for which `multiply_tile` has a loop."""
    shapes = [(rows, 1) for rows in range(1, MAX_ROWS + 1)]
    for panels in range(2, MAX_PANELS + 1):
        max_rows = min(FEW_ROWS, MAX_ROWS // panels)
        shapes += [(rows, panels) for rows in range(1, max_rows + 1)]
    return shapes


def _add_product_asm(
    b: ir.IRBuilder, instruction: str, sums: ir.Value, weights: ir.Value, factor: ir.Value
) -> ir.Value:
    """Adds a product to the sums with an instruction in inline assembly, one register at a time.

    Left to itself, LLVM loads all the factors of a tile first, and then has no registers left for the sums.
    It keeps assembly and volatile loads in their order.
    """
    register_type = ir.VectorType(emit.F32, LANES // 2)
    signature = ir.FunctionType(register_type, [register_type] * 3)
    register = "v" if _HAS_AVX512 else "x"
    constraints = f"={register},{register},{register},0"
    halves = []
    for lanes in (range(LANES // 2), range(LANES // 2, LANES)):
        operands = [emit.shuffle(b, vector, vector, lanes) for vector in (weights, factor, sums)]
        halves.append(b.asm(signature, f"{instruction} $2, $1, $0", constraints, operands, side_effect=True))
    return emit.shuffle(b, halves[0], halves[1], range(LANES))


class _VolatileLoad(ir.LoadInstr):
    """A load that LLVM may not move. llvmlite has no option for one."""

    def descr(self, buf: list[str]) -> None:
        super().descr(buf)
        buf[-1] = buf[-1].replace("load", "load volatile", 1)


def _load_factor(b: ir.IRBuilder, column: ir.Value, index: int) -> ir.Value:
    """Loads four bytes into every lane: a float32, or a pair of bfloat16."""
    load = b.load(b.gep(column, [I32(index)]))
    load.__class__ = _VolatileLoad
    return emit.splat(b, load)


def _multiply_add(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, factor: ir.Value) -> ir.Value:
    if "+fma" in FEATURES:
        return _add_product_asm(b, "vfmadd231ps", sums, weights, factor)
    return emit.fma(b, weights, factor, sums)


def add_paired(b: ir.IRBuilder, sums: ir.Value, weights: ir.Value, factor: ir.Value) -> ir.Value:
    """Adds both products of each lane's pairs of bfloat16 to its float32 sum."""
    return _add_product_asm(b, "vdpbf16ps", sums, weights, factor)


def _load_weights(b: ir.IRBuilder, pointer: ir.Value, dtype: Any, which: int) -> ir.Value:
    """Loads the weights of a pair's first input (`which` is 0) or its second (1), as float32."""
    if dtype in codes.DTYPES:
        return codes.load_floats(b, pointer, dtype, which)
    if dtype != types.uint16:
        return emit.to_float32(b, b.load(emit.address(b, pointer, I32(which * LANES)), align=2), dtype)
    pairs = b.load(b.bitcast(pointer, INTS.as_pointer()), align=2)
    if which:
        return b.bitcast(b.and_(pairs, INTS(-1 << 16)), FLOATS)
    return b.bitcast(b.shl(pairs, INTS(16)), FLOATS)


def _load_weight_pairs(b: ir.IRBuilder, pointer: ir.Value, dtype: Any) -> ir.Value:
    """Loads the weights of both inputs of a pair, as two bfloat16 in each lane."""
    if dtype == types.uint16:
        return b.load(b.bitcast(pointer, FLOATS.as_pointer()), align=2)
    return codes.load_pairs(b, pointer, dtype)


def _add_pair(
    b: ir.IRBuilder, totals: list[ir.Value], pointer: ir.Value, inputs: list[ir.Value], dtype: Any, is_paired: bool
) -> None:
    """Adds what a pair of inputs gives to each row's total. `pointer` is to its weights, `inputs` to each row's."""
    if is_paired:
        weights = _load_weight_pairs(b, pointer, dtype)
        for pair, total in zip(inputs, totals, strict=True):
            b.store(add_paired(b, b.load(total), weights, _load_factor(b, pair, 0)), total)
        return
    for which in range(2):
        weights = _load_weights(b, pointer, dtype, which)
        for pair, total in zip(inputs, totals, strict=True):
            b.store(_multiply_add(b, b.load(total), weights, _load_factor(b, pair, which)), total)


@intrinsic
def multiply_tile(
    _: Any,
    sums: Any,
    x: Any,
    x_start: Any,
    rows: Any,
    weights: Any,
    first_panel: Any,
    panels: Any,
    panel_stride: Any,
    pairs: Any,
    first_pair: Any,
    end_pair: Any,
    ahead: Any,
    ahead_step: Any,
) -> Intrinsic:
    """Sets `sums[:panels, :rows]`, of LANES each, for panels that lie `panel_stride` apart from `first_panel` on.

    From `x_start` on, `x` has pairs of float32 or of bfloat16, laid out as TRANSPOSES_TILES says. Those from
    `first_pair` up to `end_pair` are summed. Where that pays, it meanwhile prefetches the weights
    that lie `ahead` of each panel's start, `ahead_step` of them for each pair.

    Sums stay in registers only if their number is fixed, so there is a loop for each of `_tile_shapes()`, and `rows`
    and `panels` must be one of those.
    """
    is_paired = x.dtype == types.uint32
    weight_dtype = weights.dtype
    pair_width = codes.pair_width(weight_dtype)
    pair_bytes = pair_width * weight_dtype.bitwidth // 8

    def build(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        sums, x, x_start, rows, weights, first_panel, panels, panel_stride = arguments[:8]
        pairs, first_pair, end_pair, ahead, ahead_step = arguments[8:]
        intp = pairs.type

        def input_pointer(num_rows: int, row: int, pair: ir.Value) -> ir.Value:
            if TRANSPOSES_TILES:
                offset = b.add(b.mul(pair, intp(num_rows)), intp(row))
            else:
                offset = b.add(b.mul(pairs, intp(row)), pair)
            return b.bitcast(b.gep(x, [b.add(x_start, offset)]), emit.F32.as_pointer())

        def build_loop(num_rows: int, panel_starts: list[ir.Value]) -> None:
            totals = [[cgutils.alloca_once_value(b, FLOATS(0.0)) for _ in range(num_rows)] for _ in panel_starts]
            prefetches = _IS_AMD or len(panel_starts) == 1 or weight_dtype in codes.DTYPES
            locality = emit.READ_ONCE if _IS_AMD and num_rows <= FEW_ROWS else emit.L2_CACHE
            # What is read once goes to the L1 cache, which the panels must share.
            distance = b.sdiv(ahead, intp(len(panel_starts))) if locality == emit.READ_ONCE else ahead
            with cgutils.for_range(b, end_pair, start=first_pair) as loop:
                inputs = [input_pointer(num_rows, row, loop.index) for row in range(num_rows)]
                if prefetches:
                    for start in panel_starts:
                        upcoming = b.gep(start, [b.add(distance, b.mul(loop.index, ahead_step))])
                        emit.prefetch(b, upcoming, pair_bytes, locality)
                for start, panel_totals in zip(panel_starts, totals, strict=True):
                    pointer = b.gep(start, [b.mul(loop.index, intp(pair_width))])
                    _add_pair(b, panel_totals, pointer, inputs, weight_dtype, is_paired)
            for index, total in enumerate(chain(*totals)):
                b.store(b.load(total), emit.address(b, sums, intp(index * LANES)), align=4)

        def panel_start(panel: int) -> ir.Value:
            index = b.add(first_panel, b.mul(panel_stride, intp(panel)))
            return b.gep(weights, [b.mul(index, b.mul(pairs, intp(pair_width)))])

        for num_rows, num_panels in _tile_shapes():
            rows_match = b.icmp_signed("==", rows, intp(num_rows))
            panels_match = b.icmp_signed("==", panels, intp(num_panels))
            with b.if_then(b.and_(rows_match, panels_match)):
                build_loop(num_rows, [panel_start(panel) for panel in range(num_panels)])

    return emit.lower(types.void(sums, x, types.intp, types.intp, weights, *[types.intp] * 8), build)


@intrinsic
def multiply_strided(
    _: Any,
    sums: Any,
    sums_start: Any,
    decay: Any,
    rows: Any,
    x: Any,
    row_stride: Any,
    depth_stride: Any,
    panel: Any,
    panel_start: Any,
    depth: Any,
    cache: Any,
) -> Intrinsic:
    """Computes `sums[row] += x[row * row_stride + k * depth_stride] * panel[k]` for each k below `depth`.

    `sums[row]` and `panel[k]` are vectors. The sums are first multiplied by the vector `decay`, or with None start from
    zero. All arrays are float32, but `x` and `panel` hold the factors that `pairing.py` has for this `cache`.
    """
    add_product = add_paired if is_paired_for(cache) else _multiply_add
    starts_from_zero = decay == types.none

    def build(b: ir.IRBuilder, *arguments: ir.Value) -> None:
        sums, sums_start, decay, rows, x, row_stride, depth_stride, panel, panel_start, depth, _ = arguments
        intp = rows.type

        def initial_sum(pointer: ir.Value) -> ir.Value:
            if starts_from_zero:
                return FLOATS(0.0)
            return b.fmul(b.load(pointer, align=4), decay)

        def build_loop(row_numbers: list[ir.Value]) -> None:
            pointers = [emit.address(b, sums, b.add(sums_start, b.mul(row, intp(LANES)))) for row in row_numbers]
            totals = [cgutils.alloca_once_value(b, initial_sum(pointer)) for pointer in pointers]
            with cgutils.for_range(b, depth) as loop:
                vector = b.load(emit.address(b, panel, b.add(panel_start, b.mul(loop.index, intp(LANES)))), align=4)
                column = b.gep(x, [b.mul(loop.index, depth_stride)])
                for row, total in zip(row_numbers, totals, strict=True):
                    factor = _load_factor(b, b.gep(column, [b.mul(row, row_stride)]), 0)
                    b.store(add_product(b, b.load(total), vector, factor), total)
            for pointer, total in zip(pointers, totals, strict=True):
                b.store(b.load(total), pointer, align=4)

        rows_done = intp(0)
        for rows_at_once in (_STRIDED_ROWS, 1):
            end = b.sub(rows, b.srem(b.sub(rows, rows_done), intp(rows_at_once)))
            with cgutils.for_range_slice(b, rows_done, end, intp(rows_at_once)) as (first_row, _):
                build_loop([b.add(first_row, intp(row)) for row in range(rows_at_once)])
            rows_done = end

    intp = types.intp
    return emit.lower(types.void(sums, intp, decay, intp, x, intp, intp, panel, intp, intp, cache), build)
