"""Rotary embedding, fused with the norms of heads before it and the write to the cache after it."""

from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import HeadNorms, Rotation
from testbed.kernels.triton.fp8 import store_narrowed
from testbed.kernels.triton.launch import launch


@triton.jit
def _turn(
    target: tl.tensor,
    source: tl.tensor,
    loads: tl.tensor,
    stores: tl.tensor,
    weights: tl.tensor,
    dims: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    NORMS: tl.constexpr,
) -> None:
    """`target` and `source` point at the first halves of some heads, one to a row."""
    first = tl.load(source, loads, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, loads, other=0.0).to(tl.float32)
    if NORMS:
        scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / (2 * HALF) + eps)[:, None]
        first = first * scale * tl.load(weights + dims, dims < HALF, other=0.0)
        second = second * scale * tl.load(weights + HALF + dims, dims < HALF, other=0.0)
    store_narrowed(target, first * cos - second * sin, stores)
    store_narrowed(target + HALF, second * cos + first * sin, stores)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rotate_and_store_kernel(
    query: tl.tensor,
    qkv: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    NORMS: tl.constexpr,
) -> None:
    """One program takes one KV head of one token, with the query heads that share it."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims, members = tl.arange(0, PADDED_HALF)[None, :], tl.arange(0, PADDED_GROUP)[:, None]
    is_dim = dims < HALF
    cos = tl.load(cosines + token * HALF + dims, is_dim, other=0.0)
    sin = tl.load(sines + token * HALF + dims, is_dim, other=0.0)
    heads = qkv + token * ((GROUP + 2) * NUM_KV_HEADS * 2 * HALF)

    columns, is_query = (kv_head * GROUP + members) * (2 * HALF) + dims, is_dim & (members < GROUP)
    target = query + token * (GROUP * NUM_KV_HEADS * 2 * HALF) + columns
    _turn(target, heads + columns, is_query, is_query, query_norm, dims, cos, sin, eps, HALF, NORMS)

    slot = tl.load(slots + token).to(tl.int64)
    stores = dims < tl.where(slot >= 0, HALF, 0)
    place = ((slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * (2 * HALF) + dims
    key = heads + (GROUP * NUM_KV_HEADS + kv_head) * (2 * HALF) + dims
    _turn(key_cache + place, key, is_dim, stores, key_norm, dims, cos, sin, eps, HALF, NORMS)
    value = key + NUM_KV_HEADS * 2 * HALF
    store_narrowed(value_cache + place, tl.load(value, is_dim), stores)
    store_narrowed(value_cache + place + HALF, tl.load(value + HALF, is_dim), stores)


def rotate_and_store(
    qkv: Tensor, rotation: Rotation, norms: HeadNorms | None, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> Tensor:
    _, num_kv_heads, block_size, head_dim = key_cache.shape
    tokens, group = len(qkv), qkv.shape[1] // num_kv_heads - 2
    query = qkv.new_empty(tokens, group * num_kv_heads, head_dim)
    padded_group, padded_half = triton.next_power_of_2(group), triton.next_power_of_2(head_dim // 2)
    query_norm, key_norm, eps = norms or (qkv, qkv, 0.0)
    launch(
        rotate_and_store_kernel,
        (tokens, num_kv_heads),
        *(query, qkv, *rotation, query_norm, key_norm, key_cache, value_cache, slots, eps),
        NUM_KV_HEADS=num_kv_heads,
        GROUP=group,
        PADDED_GROUP=padded_group,
        BLOCK_SIZE=block_size,
        HALF=head_dim // 2,
        PADDED_HALF=padded_half,
        NORMS=norms is not None,
        num_warps=min(8, max(1, padded_group * padded_half // 256)),
    )
    return query
