"""Rotary embedding, fused with the norms of heads before it and the write to the cache after it."""

from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import HeadNorms, Rotation
from testbed.kernels.triton.fp8 import store_narrowed
from testbed.kernels.triton.launch import launch


@triton.jit
def _rotate(
    target: tl.tensor,
    source: tl.tensor,
    load_mask: tl.tensor,
    store_mask: tl.tensor,
    weights: tl.tensor,
    dims: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    HAS_NORMS: tl.constexpr,
) -> None:
    """Applies any norm, and RoPE, to some heads. `target` and `source` point at their first halves, one to a row."""
    first = tl.load(source, load_mask, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, load_mask, other=0.0).to(tl.float32)
    if HAS_NORMS:
        scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / (2 * HALF) + eps)[:, None]
        first = first * scale * tl.load(weights + dims, dims < HALF, other=0.0)
        second = second * scale * tl.load(weights + HALF + dims, dims < HALF, other=0.0)
    store_narrowed(target, first * cos - second * sin, store_mask)
    store_narrowed(target + HALF, second * cos + first * sin, store_mask)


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
    HAS_NORMS: tl.constexpr,
) -> None:
    """Takes one KV head of one token, with the `GROUP` of query heads that share it. `HALF` is half a head."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    dims = tl.arange(0, PADDED_HALF)[None, :]
    heads_in_group = tl.arange(0, PADDED_GROUP)[:, None]
    is_dim = dims < HALF
    cos = tl.load(cosines + token * HALF + dims, is_dim, other=0.0)
    sin = tl.load(sines + token * HALF + dims, is_dim, other=0.0)
    heads = qkv + token * ((GROUP + 2) * NUM_KV_HEADS * 2 * HALF)

    columns = (kv_head * GROUP + heads_in_group) * (2 * HALF) + dims
    is_query = is_dim & (heads_in_group < GROUP)
    target = query + token * (GROUP * NUM_KV_HEADS * 2 * HALF) + columns
    _rotate(target, heads + columns, is_query, is_query, query_norm, dims, cos, sin, eps, HALF, HAS_NORMS)

    slot = tl.load(slots + token).to(tl.int64)
    # Padding has no slot, and writes nothing.
    store_mask = dims < tl.where(slot >= 0, HALF, 0)
    offsets = ((slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * (2 * HALF) + dims
    key = heads + (GROUP * NUM_KV_HEADS + kv_head) * (2 * HALF) + dims
    _rotate(key_cache + offsets, key, is_dim, store_mask, key_norm, dims, cos, sin, eps, HALF, HAS_NORMS)
    value = key + NUM_KV_HEADS * 2 * HALF
    store_narrowed(value_cache + offsets, tl.load(value, is_dim), store_mask)
    store_narrowed(value_cache + offsets + HALF, tl.load(value + HALF, is_dim), store_mask)


def rotate_and_store(
    qkv: Tensor, rotation: Rotation, norms: HeadNorms | None, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> Tensor:
    _, num_kv_heads, block_size, head_dim = key_cache.shape
    tokens = len(qkv)
    group = qkv.shape[1] // num_kv_heads - 2
    query = qkv.new_empty(tokens, group * num_kv_heads, head_dim)
    padded_group = triton.next_power_of_2(group)
    padded_half = triton.next_power_of_2(head_dim // 2)
    # Without norms, the kernel gets pointers that it never reads.
    query_norm, key_norm, eps = norms or (qkv, qkv, 0.0)
    launch(
        rotate_and_store_kernel,
        (tokens, num_kv_heads),
        query,
        qkv,
        rotation.cos,
        rotation.sin,
        query_norm,
        key_norm,
        key_cache,
        value_cache,
        slots,
        eps,
        NUM_KV_HEADS=num_kv_heads,
        GROUP=group,
        PADDED_GROUP=padded_group,
        BLOCK_SIZE=block_size,
        HALF=head_dim // 2,
        PADDED_HALF=padded_half,
        HAS_NORMS=norms is not None,
        num_warps=min(8, max(1, padded_group * padded_half // 256)),
    )
    return query
