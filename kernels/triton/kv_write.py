"""Scatter a batch's new keys and values into the paged cache."""

import torch
from torch import Tensor

import triton
import triton.language as tl


@triton.jit
def write_kv_kernel(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    key_token_stride: tl.tensor,
    value_token_stride: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    """One program copies all heads of one token."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    columns = tl.arange(0, PADDED_WIDTH)
    is_real = columns < NUM_KV_HEADS * HEAD_DIM
    head_block = slot // BLOCK_SIZE * NUM_KV_HEADS + columns // HEAD_DIM
    target = (head_block * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_DIM + columns % HEAD_DIM
    tl.store(key_cache + target, tl.load(key + token * key_token_stride + columns, is_real), is_real)
    tl.store(value_cache + target, tl.load(value + token * value_token_stride + columns, is_real), is_real)


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    _, num_kv_heads, block_size, head_dim = key_cache.shape
    with torch.cuda.device_of(key):  # Triton launches on the current GPU, wherever the tensors are.
        write_kv_kernel[(len(slots),)](
            key,
            value,
            key_cache,
            value_cache,
            slots,
            key.stride(0),
            value.stride(0),
            NUM_KV_HEADS=num_kv_heads,
            BLOCK_SIZE=block_size,
            HEAD_DIM=head_dim,
            PADDED_WIDTH=triton.next_power_of_2(num_kv_heads * head_dim),
            enable_fp_fusion=True,  # Triton warns that its default is about to change.
        )
