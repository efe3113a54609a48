"""Attention for a few decodes in one launch: the last split of a context to finish also merges all of them."""

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.triton.attention import (
    INITIAL_MAX,
    attention_kernel,
    keys_per_split,
    paged_attention,
    plan_launch,
)
from testbed.kernels.triton.launch import launch, wait_for_previous_kernel

# So many float32 values of the splits are merged at a time. It is 32 registers in each of 128 threads.
_MERGED_VALUES = 4096


@triton.jit
def _merge_group(
    output: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    first_head: tl.tensor,
    used_splits: tl.tensor,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
) -> None:
    """Averages the splits of the heads that share a KV head, each by its share of the softmax's weight."""
    in_group = tl.arange(0, PADDED_GROUP)[:, None, None]
    dims = tl.arange(0, PADDED_DIM)[None, None, :]
    heads = first_head + in_group
    is_value = (in_group < GROUP) & (dims < HEAD_DIM)
    largest = tl.full([PADDED_GROUP, 1, 1], INITIAL_MAX, tl.float32)
    total = tl.zeros([PADDED_GROUP, 1, 1], tl.float32)
    merged = tl.zeros([PADDED_GROUP, 1, PADDED_DIM], tl.float32)
    for first_split in range(0, used_splits, TILE_SPLITS):
        splits = first_split + tl.arange(0, TILE_SPLITS)[None, :, None]
        indices = heads * tl.num_programs(2) + splits
        is_used = splits < used_splits
        # Other multiprocessors wrote these, so the loads pass by this one's cache.
        logs = tl.load(log_sums + indices, is_used & (in_group < GROUP), other=float("-inf"), cache_modifier=".cg")
        values = tl.load(parts + indices * HEAD_DIM + dims, is_used & is_value, other=0.0, cache_modifier=".cg")
        new_largest = tl.maximum(largest, tl.max(logs, axis=1, keep_dims=True))
        decay = tl.exp2(largest - new_largest)
        weights = tl.exp2(logs - new_largest)
        total = total * decay + tl.sum(weights, axis=1, keep_dims=True)
        merged = merged * decay + tl.sum(values * weights, axis=1, keep_dims=True)
        largest = new_largest
    merged /= tl.maximum(total, 1.0)
    tl.store(output + heads * HEAD_DIM + dims, merged.to(output.dtype.element_ty), is_value)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["seq_lens", "table_rows"])
def decode_attention_kernel(
    output: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    arrivals: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    table_rows: tl.tensor,
    table_stride: tl.tensor,
    scale_log2: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Runs `attention_kernel` on one split that has keys, and counts it in `arrivals`. No program waits for another."""
    wait_for_previous_kernel(OVERLAPS)
    seq = tl.num_programs(0) - 1 - tl.program_id(0)
    # Padding has no keys, and still needs one split to write its zeros.
    num_keys = tl.maximum(1, tl.load(seq_lens + seq))
    if WINDOW:
        num_keys = tl.minimum(num_keys, WINDOW)
    used_splits = tl.cdiv(num_keys, keys_per_split(num_keys))
    if tl.program_id(2) >= used_splits:
        return

    attention_kernel(
        parts,
        log_sums,
        query,
        key_cache,
        value_cache,
        None,
        seq_lens,
        block_tables,
        table_rows,
        None,
        table_stride,
        scale_log2,
        NUM_KV_HEADS,
        GROUP,
        BLOCK_SIZE,
        HEAD_DIM,
        PADDED_DIM,
        WINDOW,
        TILE_ROWS,
        TILE_KEYS,
        ONLY_DECODES=True,
        IS_SPLIT=True,
    )
    # One thread counts for the program, so all must have stored their results first.
    tl.debug_barrier()
    group = seq * NUM_KV_HEADS + tl.program_id(1)
    if tl.atomic_add(arrivals + group, 1, sem="acq_rel", scope="gpu") == used_splits - 1:
        tl.store(arrivals + group, 0)
        _merge_group(
            output, parts, log_sums, group * GROUP, used_splits, GROUP, PADDED_GROUP, HEAD_DIM, PADDED_DIM, TILE_SPLITS
        )


def decode_attention(
    query: Tensor, kv_cache: Tensor, batch: AttentionBatch, window: int, arrivals: Tensor, overlaps: bool
) -> Tensor:
    """Returns `paged_attention`, which it calls for a batch whose contexts are not split.

    `arrivals` holds an int32 zero for each KV head of each sequence, and is left so.
    """
    key_cache, value_cache = kv_cache
    plan = plan_launch(query, key_cache, batch, window)
    splits = plan.grid[2]
    if splits == 1:
        return paged_attention(query, key_cache, value_cache, batch, window)
    num_tokens, num_heads, head_dim = query.shape
    output = torch.empty_like(query)
    parts = query.new_empty(num_tokens, num_heads, splits, head_dim, dtype=torch.float32)
    padded_group = triton.next_power_of_2(plan.options["GROUP"])
    launch(
        decode_attention_kernel,
        plan.grid,
        output,
        parts,
        parts.new_empty(num_tokens, num_heads, splits),
        arrivals,
        query,
        key_cache,
        value_cache,
        batch.seq_lens,
        batch.block_tables,
        batch.table_rows,
        PADDED_GROUP=padded_group,
        TILE_SPLITS=max(1, _MERGED_VALUES // (padded_group * plan.options["PADDED_DIM"])),
        OVERLAPS=overlaps,
        launch_pdl=overlaps,
        **plan.options,
    )
    return output
