"""The residual add fused with RMSNorm, and SiLU fused with its product. Each reads and writes its rows once."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.triton.launch import launch

_SILU_COLUMNS = 1024


@triton.jit
def add_rms_norm_kernel(
    output: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """Adds and norms one token."""
    columns = tl.arange(0, PADDED_WIDTH)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    mask = columns < WIDTH
    total = tl.load(x + offsets, mask, other=0.0).to(tl.float32) + tl.load(residual + offsets, mask, other=0.0)
    rounded = total.to(residual.dtype.element_ty)
    tl.store(residual + offsets, rounded, mask)
    # The norm is of what was stored, as in the reference.
    total = rounded.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * tl.load(weight + columns, mask)
    tl.store(output + offsets, normed.to(output.dtype.element_ty), mask)


@triton.jit
def silu_and_multiply_kernel(output: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Computes so many `COLUMNS` of one token."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns < WIDTH
    gate = tl.load(gate_up + 2 * token * WIDTH + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * token + 1) * WIDTH + columns, mask, other=0.0)
    tl.store(output + token * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty), mask)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    output = torch.empty_like(x)
    padded = triton.next_power_of_2(width)
    warps = min(16, max(1, padded // 512))
    launch(
        add_rms_norm_kernel,
        (tokens,),
        output,
        x,
        residual,
        weight,
        eps,
        WIDTH=width,
        PADDED_WIDTH=padded,
        num_warps=warps,
    )
    return output


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, _SILU_COLUMNS))
    launch(silu_and_multiply_kernel, grid, output, gate_up, WIDTH=width, COLUMNS=_SILU_COLUMNS)
    return output
