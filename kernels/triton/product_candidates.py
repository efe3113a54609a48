"""The products that may replace the widening kernel on a GPU, for each kind of quantised matrix and range of rows.

Within a range, a candidate launches the same compiled kernels for any number of rows.
"""

from collections.abc import Callable
from functools import partial

import torch

from testbed.kernels.products import MatrixKind, Product, RowRange
from testbed.kernels.triton.experts import FEW_ROWS_PER_EXPERT, grouped_linear
from testbed.kernels.triton.int4_vector import int4_vector_linear
from testbed.kernels.triton.quantized_tiles import Tiling
from testbed.kernels.triton.split_linear import split_linear
from testbed.kernels.triton.w8a8 import int_mm_linear, on_quantized_rows, scaled_mm_linear

# The ends of the ranges include those at which the widening kernel changes its tiles.
_ONE = RowRange(first=1, typical=1, last=1)
_FEW = RowRange(first=2, typical=8, last=16)
_SOME = RowRange(first=17, typical=64, last=128)
_MANY = RowRange(first=129, typical=256, last=512)
_MOST = RowRange(first=513, typical=2048, last=None)

_THIN = Tiling(rows=16, outputs=64, inputs=128, num_stages=4)
# For each range, a tiling and the programs that a tile of rows should have: a few for each multiprocessor in all.
_WIDENING_LAUNCHES = {
    _ONE: (_THIN, 512),
    _FEW: (_THIN, 512),
    _SOME: (Tiling(rows=64, outputs=64, inputs=128), 256),
    _MANY: (Tiling(rows=128, outputs=128, inputs=64, num_warps=8), 64),
    _MOST: (Tiling(rows=128, outputs=128, inputs=64, num_warps=8), 1),
}
_W8A8_LAUNCHES = _WIDENING_LAUNCHES | {
    _MANY: (Tiling(rows=128, outputs=64, inputs=128), 1),
    _MOST: (Tiling(rows=256, outputs=128, inputs=128, num_warps=8), 1),
}
# Ada's, the first with FP8 units.
_FP8_CAPABILITY = (8, 9)
# torch's 8-bit products need both of a matrix's sizes to be multiples of this.
_TORCH_ALIGNMENT = 16


def candidates(kind: MatrixKind, capability: tuple[int, int]) -> dict[RowRange, dict[str, Product]]:
    """Returns, by range of rows, the products that a GPU of this compute capability could use in a 16-bit model."""
    has_units = kind.dtype == torch.int8 or (kind.dtype == torch.uint8 and capability >= _FP8_CAPABILITY)
    found = {}
    for rows in _row_ranges(kind):
        found[rows] = _widening_products(kind, rows)
        if has_units and kind.groups == 1:
            found[rows] |= _w8a8_products(kind, rows)
    return found


def _row_ranges(kind: MatrixKind) -> list[RowRange]:
    """Returns ranges that cover all numbers of rows, in order."""
    if not kind.experts:
        return list(_WIDENING_LAUNCHES)
    few = FEW_ROWS_PER_EXPERT * kind.experts
    return [RowRange(first=1, typical=few // 4, last=few), RowRange(first=few + 1, typical=8 * few, last=None)]


def _widening_products(kind: MatrixKind, rows: RowRange) -> dict[str, Product]:
    if kind.experts:
        return {}
    tiling, programs = _WIDENING_LAUNCHES[rows]
    is_int4 = kind.dtype == torch.int32
    found = {}
    # Unsplit, it would differ from the widening kernel only in how it unpacks 4 bits.
    if is_int4 or rows != _MOST:
        found["split-K widening"] = Product(partial(split_linear, tiling=tiling, programs=programs))
    if is_int4 and rows == _ONE:
        for outputs in (4, 8):
            found[f"vector by {outputs} outputs"] = Product(partial(int4_vector_linear, tile_outputs=outputs))
    return found


def _w8a8_products(kind: MatrixKind, rows: RowRange) -> dict[str, Product]:
    if kind.experts:
        return {"W8A8 in Triton": Product(partial(on_quantized_rows, grouped_linear), quantizes_activations=True)}
    tiling, programs = _W8A8_LAUNCHES[rows]
    own = partial(split_linear, tiling=tiling, programs=programs)
    runs: dict[str, Callable[..., torch.Tensor]] = {"W8A8 in Triton": partial(on_quantized_rows, own)}
    if kind.inputs % _TORCH_ALIGNMENT == 0 and kind.outputs % _TORCH_ALIGNMENT == 0:
        runs |= _torch_products(kind)
    return {name: Product(run, quantizes_activations=True) for name, run in runs.items()}


def _torch_products(kind: MatrixKind) -> dict[str, Callable[..., torch.Tensor]]:
    if kind.dtype == torch.int8:
        return {"W8A8 in torch": int_mm_linear}
    return {
        "W8A8 in torch": partial(scaled_mm_linear, fast_accum=True),
        # The error of fast sums grows with the inputs, and the comparison with the reference may refuse it.
        "W8A8 in torch with float32 sums": partial(scaled_mm_linear, fast_accum=False),
    }
