"""Paged attention with an online softmax, for batches that mix prefills and decodes.

A *row* is one query head of one token. The rows of a sequence that share a KV head are cut into tiles,
so a key is loaded once for its whole group, and even a decode is a matrix product for the tensor cores.
Each tile goes through its context TILE_KEYS keys at a time, keeping each row's largest score and sum of weights.

When a few decodes would leave most of the GPU idle, each context is split among several programs, and a
second kernel merges their parts.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.triton.fp8 import widen
from testbed.kernels.triton.launch import launch
from triton.language.target_info import current_target

# `tl.dot` takes no smaller side.
_MIN_DOT_SIZE = 16
# About four for each multiprocessor of a large GPU.
_TARGET_PROGRAMS = 512
_MAX_SPLITS = 64
_MAX_REGISTERS = 255
_HOPPER = 90
_MIN_KEYS_PER_SPLIT = tl.constexpr(128)
# The largest score before there is any. It is finite, so that a row that sees none of a tile's keys gives zeros, and
# not NaN.
INITIAL_MAX = tl.constexpr(-1e30)


@triton.jit
def first_tile_of(query_start: tl.tensor, seq: tl.tensor, GROUP: tl.constexpr, TILE_ROWS: tl.constexpr) -> tl.tensor:
    """Returns the number of a sequence's first tile. Giving each a tile to spare leaves no prefix sum to prepare."""
    return tl.load(query_start + seq) * GROUP // TILE_ROWS + seq


@triton.jit
def sequence_of(
    tile: tl.tensor, query_start: tl.tensor, num_seqs: tl.tensor, GROUP: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tl.tensor:
    """Returns the sequence that a tile belongs to, by bisecting for the last whose first tile is not after it."""
    seq = tl.zeros_like(tile)
    candidates = num_seqs
    while candidates > 1:
        half = candidates // 2
        seq = tl.where(first_tile_of(query_start, seq + half, GROUP, TILE_ROWS) <= tile, seq + half, seq)
        candidates -= half
    return seq


@triton.jit
def keys_per_split(num_keys: tl.tensor) -> tl.tensor:
    """Returns how many of a context's keys each split takes. The last splits may be left with none."""
    even_share = tl.cdiv(num_keys, tl.num_programs(2))
    return tl.cdiv(even_share, _MIN_KEYS_PER_SPLIT) * _MIN_KEYS_PER_SPLIT


# These change from step to step, and specialising on them would compile again in the middle of a run.
@triton.jit(
    do_not_specialize=["num_seqs", "table_stride"],
    do_not_specialize_on_alignment=["query_start", "seq_lens", "table_rows"],
)
def attention_kernel(
    output: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    query_start: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    table_rows: tl.tensor,
    num_seqs: tl.tensor,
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
    ONLY_DECODES: tl.constexpr,
    IS_SPLIT: tl.constexpr,
) -> None:
    """Takes one tile of rows, for one KV head, through one split of the keys that they may see.

    With `IS_SPLIT`, the output is `[T, heads, splits, HEAD_DIM]`, and `log_sums` gets log2 of each split's weight.
    """
    # The tiles that see the most keys start first, so that none is left running alone at the end.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    if ONLY_DECODES:
        seq = tile
        first_token = tile
        query_len = 1
        first_row = 0
    else:
        seq = sequence_of(tile, query_start, num_seqs, GROUP, TILE_ROWS)
        first_token = tl.load(query_start + seq)
        query_len = tl.load(query_start + seq + 1) - first_token
        first_row = (tile - first_tile_of(query_start, seq, GROUP, TILE_ROWS)) * TILE_ROWS
        if first_row >= query_len * GROUP:
            return

    rows = first_row + tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    heads = (first_token + rows // GROUP).to(tl.int64) * (NUM_KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
    is_row = rows < query_len * GROUP
    is_query = is_row[:, None] & (dims < HEAD_DIM)
    queries = tl.load(query + heads[:, None] * HEAD_DIM + dims, is_query, other=0.0)

    seq_len = tl.load(seq_lens + seq)
    row_positions = (seq_len - query_len + rows // GROUP)[:, None]
    end_key = tl.minimum(seq_len, seq_len - query_len + (first_row + TILE_ROWS - 1) // GROUP + 1)
    start_key = tl.zeros_like(end_key)
    if WINDOW:
        start_key = tl.maximum(0, seq_len - query_len + first_row // GROUP - WINDOW + 1)
    if IS_SPLIT:
        split_keys = keys_per_split(end_key - start_key)
        start_key += tl.program_id(2) * split_keys
        end_key = tl.minimum(end_key, start_key + split_keys)
    table = block_tables + tl.load(table_rows + seq).to(tl.int64) * table_stride

    row_max = tl.full([TILE_ROWS], INITIAL_MAX, tl.float32)
    row_sum = tl.zeros([TILE_ROWS], tl.float32)
    acc = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    for first_key in range(start_key, end_key, TILE_KEYS):
        positions = first_key + tl.arange(0, TILE_KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, positions < end_key, other=0).to(tl.int64)
        cache_rows = (blocks * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = cache_rows[:, None] * HEAD_DIM + dims
        # Unwritten slots are never loaded, since a weight of zero would not cancel a NaN.
        is_written = (positions < end_key)[:, None] & (dims < HEAD_DIM)
        keys = widen(tl.load(key_cache + offsets, is_written, other=0), queries.dtype)
        values = widen(tl.load(value_cache + offsets, is_written, other=0), queries.dtype)

        # "ieee" keeps float32 from being rounded to TF32. It does not affect 16-bit inputs.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale_log2
        is_visible = positions[None, :] <= row_positions
        if WINDOW:
            is_visible &= positions[None, :] > row_positions - WINDOW
        scores = tl.where(is_visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        decay = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        row_sum = row_sum * decay + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        row_max = new_max

    # The largest score has a weight of 1, so a smaller sum is that of no keys.
    row_sum = tl.maximum(row_sum, 1.0)
    if IS_SPLIT:
        heads = heads * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + heads, row_max + tl.log2(row_sum), is_row)
    tl.store(output + heads[:, None] * HEAD_DIM + dims, (acc / row_sum[:, None]).to(output.dtype.element_ty), is_query)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    output: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Averages the splits of one head of one token, each by its share of the softmax's weight."""
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    part_indices = head * num_splits + splits
    is_split = splits < num_splits
    logs = tl.load(log_sums + part_indices, is_split, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    is_part = is_split[:, None] & (dims < HEAD_DIM)[None, :]
    weighted = tl.load(parts + part_indices[:, None] * HEAD_DIM + dims[None, :], is_part, other=0.0) * weights[:, None]
    merged = tl.sum(weighted, axis=0) / tl.sum(weights)
    tl.store(output + head * HEAD_DIM + dims, merged.to(output.dtype.element_ty), dims < HEAD_DIM)


class _Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


def _choose_tiling(only_decodes: bool, head_dim: int, value_bytes: int, is_fp8: bool) -> _Tiling:
    """Returns small tiles for decodes and large ones for prefills.

    All but Hopper's fit the 99 KiB of shared memory that the smaller cards have.
    """
    head_bytes = head_dim * value_bytes
    if only_decodes:
        keys = max(_MIN_DOT_SIZE, min(64, 16_384 // head_bytes))
        return _Tiling(rows=_MIN_DOT_SIZE, keys=keys, num_warps=4, num_stages=3)
    # Wider heads leave fewer registers for the scores, and so does widening FP8.
    if head_bytes > 512:
        return _Tiling(rows=32, keys=16, num_warps=8, num_stages=2)
    if head_bytes > 256 or value_bytes != 2:
        return _Tiling(rows=64, keys=16, num_warps=8, num_stages=2)
    if is_fp8:
        return _Tiling(rows=128, keys=32, num_warps=8, num_stages=2)
    if getattr(current_target(), "arch", None) == _HOPPER:
        # Reading the block table takes stages too, so keys are only fetched ahead with five.
        return _Tiling(rows=128, keys=64, num_warps=8, num_stages=5)
    return _Tiling(rows=128, keys=64, num_warps=8, num_stages=2)


def _choose_splits(batch: AttentionBatch, num_kv_heads: int, window: int) -> int:
    """Returns how many programs share each decode's context: enough to fill the GPU, if the contexts are that long."""
    max_keys = min(batch.max_seq_len, window or batch.max_seq_len)
    splits_with_keys = triton.cdiv(max_keys, _MIN_KEYS_PER_SPLIT.value)
    splits_to_fill_gpu = _TARGET_PROGRAMS // (len(batch.seq_lens) * num_kv_heads)
    return max(1, min(_MAX_SPLITS, splits_with_keys, splits_to_fill_gpu))


class LaunchPlan(NamedTuple):
    """How `attention_kernel` is launched for a batch."""

    # Tiles, KV heads and splits.
    grid: tuple[int, int, int]
    only_decodes: bool
    # Its sizes and settings, by the names of its arguments.
    options: dict[str, Any]


def padded_head_dim(head_dim: int) -> int:
    return max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))


def log2_scale(head_dim: int) -> float:
    """Returns what turns the product of a query and a key into a score for `exp2`."""
    return head_dim**-0.5 * math.log2(math.e)


def plan_launch(query: Tensor, key_cache: Tensor, batch: AttentionBatch, window: int) -> LaunchPlan:
    num_tokens, num_heads, head_dim = query.shape
    _, num_kv_heads, block_size, _ = key_cache.shape
    num_seqs = len(batch.seq_lens)
    group = num_heads // num_kv_heads
    padded_dim = padded_head_dim(head_dim)
    only_decodes = batch.max_query_len == 1 and group <= _MIN_DOT_SIZE
    is_fp8 = key_cache.element_size() == 1
    tiling = _choose_tiling(only_decodes, padded_dim, query.element_size(), is_fp8)
    if only_decodes:
        tiles = num_seqs
        splits = _choose_splits(batch, num_kv_heads, window)
    else:
        tiles = num_tokens * group // tiling.rows + num_seqs
        splits = 1
    options = {
        "table_stride": batch.block_tables.stride(0),
        "scale_log2": log2_scale(head_dim),
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP": group,
        "BLOCK_SIZE": block_size,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": padded_dim,
        "WINDOW": window,
        "TILE_ROWS": tiling.rows,
        "TILE_KEYS": tiling.keys,
        "num_warps": tiling.num_warps,
        "num_stages": tiling.num_stages,
        # Left to itself, the assembler spills a few of FP8's registers to fit more programs on a multiprocessor.
        "maxnreg": _MAX_REGISTERS if is_fp8 else None,
    }
    return LaunchPlan((tiles, num_kv_heads, splits), only_decodes, options)


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, window: int = 0
) -> Tensor:
    num_tokens, num_heads, head_dim = query.shape
    plan = plan_launch(query, key_cache, batch, window)
    splits = plan.grid[2]

    # With one split the kernel writes straight to the output, and never touches `log_sums`.
    output = parts = log_sums = torch.empty_like(query)
    if splits > 1:
        parts = query.new_empty(num_tokens, num_heads, splits, head_dim, dtype=torch.float32)
        log_sums = parts.new_empty(num_tokens, num_heads, splits)
    launch(
        attention_kernel,
        plan.grid,
        parts,
        log_sums,
        query,
        key_cache,
        value_cache,
        batch.query_start,
        batch.seq_lens,
        batch.block_tables,
        batch.table_rows,
        len(batch.seq_lens),
        ONLY_DECODES=plan.only_decodes,
        IS_SPLIT=splits > 1,
        **plan.options,
    )
    if splits > 1:
        launch(
            merge_kernel,
            (num_tokens * num_heads,),
            output,
            parts,
            log_sums,
            splits,
            HEAD_DIM=head_dim,
            PADDED_DIM=plan.options["PADDED_DIM"],
            MAX_SPLITS=_MAX_SPLITS,
            num_warps=8,
        )
    return output
