"""Products of 8-bit weights and 8-bit activations. Each token has a scale, and so has each output."""

from collections.abc import Callable

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix
from testbed.kernels.quantization import MAX_CODES, MIN_ACTIVATION_PEAK
from testbed.kernels.triton.fp8 import store_narrowed
from testbed.kernels.triton.launch import launch

_MIN_PEAK = tl.constexpr(MIN_ACTIVATION_PEAK)
# The last digit of a float32 of this size is worth 1, so adding it rounds, with ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)
# torch._int_mm needs more than 16 rows, and cuBLAS lacks kernels for some odd numbers of them.
_INT_MM_ROWS = 32
_SCALE_COLUMNS = 1024


@triton.jit
def quantize_rows_kernel(
    codes: tl.tensor,
    row_scales: tl.tensor,
    x: tl.tensor,
    MAX_CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Quantises one token, to the same bits as `quantization.quantize_activations`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_WIDTH)
    offsets = token * WIDTH + columns
    mask = columns < WIDTH
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(values)), _MIN_PEAK)
    max_code = tl.full([], MAX_CODE, tl.float32)
    tl.store(row_scales + token, tl.div_rn(peak, max_code))
    # The clamp also keeps the product from fusing with the sum below, which would round it otherwise.
    scaled = tl.minimum(values * tl.div_rn(max_code, peak), max_code)
    if codes.dtype.element_ty == tl.int8:
        tl.store(codes + offsets, (scaled + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8), mask)
    else:
        store_narrowed(codes + offsets, scaled, mask)


@triton.jit
def scale_sums_kernel(
    output: tl.tensor,
    sums: tl.tensor,
    row_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    num_outputs: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Scales so many `COLUMNS` of one row of integer sums. `bias` may be None."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets = row * num_outputs + columns
    mask = columns < num_outputs
    values = tl.load(sums + offsets, mask, other=0).to(tl.float32) * tl.load(row_scales + row)
    values *= tl.load(scales + columns, mask, other=0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, mask, other=0.0).to(tl.float32)
    tl.store(output + offsets, values.to(output.dtype.element_ty), mask)


def quantize_rows(x: Tensor, weight_dtype: torch.dtype, rows_multiple: int = 1) -> tuple[Tensor, Tensor]:
    """Returns `x` in the weights' format, as int8 or float8, and its float32 scales as `[rows, 1]`.

    The codes are padded to a multiple of `rows_multiple`, with rows that are never written.
    """
    rows, width = x.shape
    codes = x.new_empty(triton.cdiv(rows, rows_multiple) * rows_multiple, width, dtype=weight_dtype)
    typed = codes if weight_dtype == torch.int8 else codes.view(torch.float8_e4m3fn)
    row_scales = x.new_empty(rows, 1, dtype=torch.float32)
    padded_width = triton.next_power_of_2(width)
    launch(
        quantize_rows_kernel,
        (rows,),
        # A GPU with FP8 converts in one instruction. The interpreter's conversion rounds wrongly.
        codes if triton.knobs.runtime.interpret else typed,
        row_scales,
        x,
        MAX_CODE=MAX_CODES[weight_dtype],
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        num_warps=min(16, max(1, padded_width // 1024)),
    )
    return typed, row_scales


def on_quantized_rows(product: Callable[..., Tensor], x: Tensor, matrix: Matrix, *starts: Tensor) -> Tensor:
    """Quantises `x`, and calls one of our own products with it and its scales."""
    codes, row_scales = quantize_rows(x, matrix.weight.dtype)
    return product(codes, matrix, *starts, row_scales)


def scaled_mm_linear(x: Tensor, matrix: Matrix, *, fast_accum: bool) -> Tensor:
    """Computes `linear` in FP8 with torch. 16 must divide both of the matrix's sizes.

    With `fast_accum` the sums stay in the tensor cores, as in vLLM's kernels. On Hopper those keep only about 14 bits.
    """
    assert matrix.scales is not None
    codes, row_scales = quantize_rows(x, matrix.weight.dtype)
    weights = matrix.weight.view(codes.dtype).T
    scales = matrix.scales[:, : matrix.outputs].float()
    return torch._scaled_mm(
        codes, weights, row_scales, scales, matrix.bias, out_dtype=x.dtype, use_fast_accum=fast_accum
    )


def int_mm_linear(x: Tensor, matrix: Matrix) -> Tensor:
    """Computes `linear` in INT8 with torch. 8 must divide both of the matrix's sizes."""
    codes, row_scales = quantize_rows(x, matrix.weight.dtype, _INT_MM_ROWS)
    sums = torch._int_mm(codes, matrix.weight.T)
    output = x.new_empty(len(x), matrix.outputs)
    grid = (len(x), triton.cdiv(matrix.outputs, _SCALE_COLUMNS))
    arguments = (output, sums, row_scales, matrix.scales, matrix.bias, matrix.outputs)
    launch(scale_sums_kernel, grid, *arguments, COLUMNS=_SCALE_COLUMNS)
    return output
