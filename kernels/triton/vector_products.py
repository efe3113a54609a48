"""Products of a matrix with one row or a few, which wait for memory alone, each fused with its neighbours in a layer.

A program takes a few of the matrix's rows from end to end, so thousands of programs keep the memory busy, and no sum
is split among them. They use no tensor cores, whose smallest tile has 16 rows.

With `OVERLAPS`, a kernel is started by programmatic dependent launch. It fetches its first weights while the kernel
before it still runs, and waits for that one before it touches anything else. So that one must not write them.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import Matrix, Rotation
from testbed.kernels.triton.fp8 import store_narrowed
from testbed.kernels.triton.launch import launch, wait_for_previous_kernel


class ProductSettings(NamedTuple):
    """How the products are launched. A program takes so many `outputs`, and so many `inputs` at a time."""

    outputs: int
    inputs: int
    num_warps: int
    overlaps: bool

    def describe(self) -> str:
        launches = " with dependent launch" if self.overlaps else ""
        return f"fused in tiles of {self.outputs} x {self.inputs}{launches}"


class Norm(NamedTuple):
    """An RMSNorm of a product's input."""

    weight: Tensor
    eps: float


@triton.jit
def _multiply(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> tl.tensor:
    """Returns those `outputs` of the product, as float32 `[ROWS, outputs]`. `norm` and `bias` may be None."""
    inputs = tl.arange(0, TILE_INPUTS)[None, None, :]
    weight += outputs.to(tl.int64)[None, :, None] * INPUTS
    x += tl.arange(0, ROWS)[:, None, None] * INPUTS
    # Each weight is read once, and should not push the activations out of the cache.
    weights = tl.load(weight + inputs, inputs < INPUTS, other=0.0, eviction_policy="evict_first")
    wait_for_previous_kernel(OVERLAPS)

    # A thread loads eight neighbours at once, and adds them up without another thread's help.
    sums = tl.zeros([ROWS, outputs.shape[0], TILE_INPUTS // 8], tl.float32)
    squares = tl.zeros([ROWS, 1, TILE_INPUTS], tl.float32)
    for first_input in range(0, INPUTS, TILE_INPUTS):
        columns = first_input + inputs
        ahead = columns + TILE_INPUTS
        next_weights = tl.load(weight + ahead, ahead < INPUTS, other=0.0, eviction_policy="evict_first")
        values = tl.load(x + columns, columns < INPUTS, other=0.0).to(tl.float32)
        if norm is not None:
            squares += values * values
            values *= tl.load(norm + columns, columns < INPUTS, other=0.0).to(tl.float32)
        products = weights.to(tl.float32) * values
        sums += tl.sum(products.reshape(ROWS, outputs.shape[0], TILE_INPUTS // 8, 8), axis=3)
        weights = next_weights

    result = tl.sum(sums, axis=2)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares, axis=2) / INPUTS + eps)
    if bias is not None:
        result += tl.load(bias + outputs).to(tl.float32)[None, :]
    return result


@triton.jit
def _with_partners(first: tl.tensor, DISTANCE: tl.constexpr, TILE_OUTPUTS: tl.constexpr) -> tl.tensor:
    """Returns outputs from `first` on, each followed by the one that lies `DISTANCE` after it."""
    places = tl.arange(0, TILE_OUTPUTS)
    return first + places // 2 + places % 2 * DISTANCE


@triton.jit
def plain_product_kernel(
    output: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ADDS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Stores some outputs of a product, or with `ADDS` adds them to what `output` holds."""
    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    result = _multiply(x, norm, eps, weight, bias, outputs, ROWS, INPUTS, TILE_INPUTS, OVERLAPS)
    target = output + tl.arange(0, ROWS)[:, None] * OUTPUTS + outputs[None, :]
    if ADDS:
        result += tl.load(target).to(tl.float32)
        # Several warps may hold a copy of one sum, and all must read before one writes.
        tl.debug_barrier()
    tl.store(target, result.to(output.dtype.element_ty))


@triton.jit
def gated_product_kernel(
    output: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Computes some outputs of the gate, and the same of the up projection. Stores SiLU of one times the other."""
    PAIRS: tl.constexpr = TILE_OUTPUTS // 2
    first = tl.program_id(0) * PAIRS
    outputs = _with_partners(first, OUTPUTS // 2, TILE_OUTPUTS)
    result = _multiply(x, norm, eps, weight, bias, outputs, ROWS, INPUTS, TILE_INPUTS, OVERLAPS)
    gate, up = result.reshape(ROWS, PAIRS, 2).split()
    target = output + tl.arange(0, ROWS)[:, None] * (OUTPUTS // 2) + first + tl.arange(0, PAIRS)[None, :]
    tl.store(target, (gate * tl.sigmoid(gate) * up).to(output.dtype.element_ty))


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotated_product_kernel(
    query: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Computes some of RoPE's pairs in one head of the query, key or value, and stores them where they belong."""
    PAIRS: tl.constexpr = TILE_OUTPUTS // 2
    NUM_HEADS: tl.constexpr = OUTPUTS // (2 * HALF) - 2 * NUM_KV_HEADS
    head = tl.program_id(0) * PAIRS // HALF
    first_dim = tl.program_id(0) * PAIRS % HALF
    outputs = _with_partners(head * 2 * HALF + first_dim, HALF, TILE_OUTPUTS)
    result = _multiply(x, norm, eps, weight, bias, outputs, ROWS, INPUTS, TILE_INPUTS, OVERLAPS)
    first, second = result.reshape(ROWS, PAIRS, 2).split()

    rows = tl.arange(0, ROWS)[:, None]
    dims = first_dim + tl.arange(0, PAIRS)[None, :]
    is_rotated = head < NUM_HEADS + NUM_KV_HEADS
    cos = tl.where(is_rotated, tl.load(cosines + rows * HALF + dims), 1.0)
    sin = tl.where(is_rotated, tl.load(sines + rows * HALF + dims), 0.0)
    lower = first * cos - second * sin
    upper = second * cos + first * sin
    if head < NUM_HEADS:
        in_query = query + (rows * NUM_HEADS + head) * (2 * HALF) + dims
        store_narrowed(in_query, lower, None)
        store_narrowed(in_query + HALF, upper, None)
    else:
        slot = tl.load(slots + rows).to(tl.int64)
        kv_head = (head - NUM_HEADS) % NUM_KV_HEADS
        offsets = ((slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * (2 * HALF) + dims
        cache = key_cache if is_rotated else value_cache
        # Padding has no slot, and writes nothing.
        has_slot = dims < tl.where(slot >= 0, HALF, 0)
        store_narrowed(cache + offsets, lower, has_slot)
        store_narrowed(cache + offsets + HALF, upper, has_slot)


def normed_product(x: Tensor, norm: Norm, matrix: Matrix, settings: ProductSettings) -> Tensor:
    """Returns the product of the norm of `x`. Here and below, the number of rows must be a power of two."""
    output = x.new_empty(len(x), matrix.outputs)
    _launch_product(plain_product_kernel, output, x, norm, matrix, matrix.outputs, settings, ADDS=False)
    return output


def add_product(residual: Tensor, x: Tensor, matrix: Matrix, settings: ProductSettings) -> None:
    """Adds the product of `x` to `residual`."""
    _launch_product(plain_product_kernel, residual, x, None, matrix, matrix.outputs, settings, ADDS=True)


def gated_product(x: Tensor, norm: Norm, gate_up: Matrix, settings: ProductSettings) -> Tensor:
    """Returns `silu_and_multiply` of `normed_product`."""
    output = x.new_empty(len(x), gate_up.outputs // 2)
    _launch_product(gated_product_kernel, output, x, norm, gate_up, gate_up.outputs, settings)
    return output


def rotated_product(
    x: Tensor, norm: Norm, qkv: Matrix, rotation: Rotation, kv_cache: Tensor, slots: Tensor, settings: ProductSettings
) -> Tensor:
    """Returns `rotate_and_store` of `normed_product`, for heads without norms of their own."""
    key_cache, value_cache = kv_cache
    _, num_kv_heads, block_size, head_dim = key_cache.shape
    query = x.new_empty(len(x), qkv.outputs // head_dim - 2 * num_kv_heads, head_dim)
    _launch_product(
        rotated_product_kernel,
        query,
        x,
        norm,
        qkv,
        head_dim,
        settings,
        cosines=rotation.cos,
        sines=rotation.sin,
        key_cache=key_cache,
        value_cache=value_cache,
        slots=slots,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_SIZE=block_size,
        HALF=head_dim // 2,
    )
    return query


def _launch_product(
    kernel: Any,
    output: Tensor,
    x: Tensor,
    norm: Norm | None,
    matrix: Matrix,
    span: int,
    settings: ProductSettings,
    **more: Any,
) -> None:
    """Launches one of the kernels. Its tiles divide a `span` of outputs, so that none needs a mask."""
    rows, inputs = x.shape
    tile_outputs = math.gcd(settings.outputs, span)
    norm_weight, eps = norm or (None, 0.0)
    launch(
        kernel,
        (matrix.outputs // tile_outputs,),
        output,
        x,
        norm_weight,
        eps,
        matrix.weight,
        matrix.bias,
        OUTPUTS=matrix.outputs,
        ROWS=rows,
        INPUTS=inputs,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=min(settings.inputs, triton.next_power_of_2(inputs)),
        OVERLAPS=settings.overlaps,
        num_warps=settings.num_warps,
        launch_pdl=settings.overlaps,
        **more,
    )
