"""Paged attention with an online softmax, for batches that mix prefills and decodes.

A *row* is one query head of one token. The rows of a sequence that share a KV head are cut into tiles,
so a key is loaded once for its whole group, and even a decode is a matrix product for the tensor cores.
When a few decodes would leave most of the GPU idle, each context is split among several programs, and a
second kernel merges their parts.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.triton.fp8 import widened
from testbed.kernels.triton.launch import launch
from triton.language.target_info import current_target

_MIN_DOT_SIZE = 16
# About four for each multiprocessor of a large GPU.
_PROGRAMS_WANTED = 512
_MAX_SPLITS = 64
_MAX_REGISTERS = 255
_HOPPER = 90
_MIN_KEYS_A_SPLIT = tl.constexpr(128)
# A peak before any score. It is finite, so that a row that sees none of a tile's keys gives zeros, and not NaN.
_NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _first_tile(query_start: tl.tensor, seq: tl.tensor, GROUP: tl.constexpr, TILE_ROWS: tl.constexpr) -> tl.tensor:
    """Giving each sequence a tile to spare numbers the tiles with no prefix sum to prepare."""
    return tl.load(query_start + seq) * GROUP // TILE_ROWS + seq


@triton.jit
def _sequence_of(
    tile: tl.tensor, query_start: tl.tensor, num_seqs: tl.tensor, GROUP: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tl.tensor:
    """Bisect for the last sequence whose first tile is not after `tile`."""
    seq = tl.zeros_like(tile)
    candidates = num_seqs
    while candidates > 1:
        half = candidates // 2
        seq = tl.where(_first_tile(query_start, seq + half, GROUP, TILE_ROWS) <= tile, seq + half, seq)
        candidates -= half
    return seq


# These change from step to step, and specialising on them would compile again in the middle of a run.
@triton.jit(do_not_specialize=["num_seqs"], do_not_specialize_on_alignment=["query_start", "seq_lens", "table_rows"])
def attention_kernel(
    output: tl.tensor,
    log_totals: tl.tensor,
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
    SPLITS: tl.constexpr,
) -> None:
    """One program takes one tile of rows, for one KV head, through its share of the keys that they may see.

    With `SPLITS`, the output is `[T, heads, splits, HEAD_DIM]`, and `log_totals` gets each part's weight.
    """
    # The tiles that see the most keys start first, so that none is left running alone at the end.
    tile, kv_head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    if ONLY_DECODES:
        seq, first_token, query_len, first_row = tile, tile, 1, 0
    else:
        seq = _sequence_of(tile, query_start, num_seqs, GROUP, TILE_ROWS)
        first_token = tl.load(query_start + seq)
        query_len = tl.load(query_start + seq + 1) - first_token
        first_row = (tile - _first_tile(query_start, seq, GROUP, TILE_ROWS)) * TILE_ROWS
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
    if SPLITS:
        share = tl.cdiv(tl.cdiv(end_key - start_key, tl.num_programs(2)), _MIN_KEYS_A_SPLIT) * _MIN_KEYS_A_SPLIT
        start_key += tl.program_id(2) * share
        end_key = tl.minimum(end_key, start_key + share)
    table = block_tables + tl.load(table_rows + seq).to(tl.int64) * table_stride

    peak = tl.full([TILE_ROWS], _NO_PEAK, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    mixed = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    for first_key in range(start_key, end_key, TILE_KEYS):
        positions = first_key + tl.arange(0, TILE_KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, positions < end_key, other=0).to(tl.int64)
        cache_rows = (blocks * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = cache_rows[:, None] * HEAD_DIM + dims
        # Unwritten slots are never loaded, since a weight of zero would not cancel a NaN.
        is_written = (positions < end_key)[:, None] & (dims < HEAD_DIM)
        keys = widened(tl.load(key_cache + offsets, is_written, other=0), queries.dtype)
        values = widened(tl.load(value_cache + offsets, is_written, other=0), queries.dtype)

        # "ieee" keeps float32 from being rounded to TF32. It does not affect 16-bit inputs.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale_log2
        is_seen = positions[None, :] <= row_positions
        if WINDOW:
            is_seen &= positions[None, :] > row_positions - WINDOW
        scores = tl.where(is_seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    # The peak's own weight is 1, so a smaller total is that of no keys.
    total = tl.maximum(total, 1.0)
    if SPLITS:
        heads = heads * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_totals + heads, peak + tl.log2(total), is_row)
    tl.store(output + heads[:, None] * HEAD_DIM + dims, (mixed / total[:, None]).to(output.dtype.element_ty), is_query)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    num_splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """One program takes one head of one token."""
    head, splits, dims = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    at, is_split = head * num_splits + splits, splits < num_splits
    logs = tl.load(log_totals + at, is_split, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    is_part = is_split[:, None] & (dims < HEAD_DIM)[None, :]
    mixed = tl.load(parts + at[:, None] * HEAD_DIM + dims[None, :], is_part, other=0.0) * weights[:, None]
    merged = tl.sum(mixed, axis=0) / tl.sum(weights)
    tl.store(output + head * HEAD_DIM + dims, merged.to(output.dtype.element_ty), dims < HEAD_DIM)


class _Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int
    num_stages: int


def _choose_tiling(only_decodes: bool, head_dim: int, value_bytes: int, is_fp8: bool) -> _Tiling:
    """Small tiles for decodes and large for prefills. But for Hopper's, all fit the 99 KiB of the smaller cards."""
    head_bytes = head_dim * value_bytes
    if only_decodes:
        return _Tiling(_MIN_DOT_SIZE, keys=max(_MIN_DOT_SIZE, min(64, 16_384 // head_bytes)), num_warps=4, num_stages=3)
    # Wider heads leave fewer registers for the scores, and so does widening FP8.
    if head_bytes <= 256 and value_bytes == 2:
        # Reading the block table takes stages too, so keys are only fetched ahead with five.
        stages = 5 if not is_fp8 and getattr(current_target(), "arch", None) == _HOPPER else 2
        return _Tiling(rows=128, keys=32 if is_fp8 else 64, num_warps=8, num_stages=stages)
    return _Tiling(rows=64 if head_bytes <= 512 else 32, keys=16, num_warps=8, num_stages=2)


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, window: int = 0
) -> Tensor:
    num_tokens, num_heads, head_dim = query.shape
    _, num_kv_heads, block_size, _ = key_cache.shape
    num_seqs, group = len(batch.seq_lens), num_heads // num_kv_heads
    only_decodes = batch.max_query_len == 1 and group <= _MIN_DOT_SIZE
    dims = {"HEAD_DIM": head_dim, "PADDED_DIM": max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))}
    is_fp8 = key_cache.element_size() == 1
    tiling = _choose_tiling(only_decodes, dims["PADDED_DIM"], query.element_size(), is_fp8)
    tiles, splits = num_tokens * group // tiling.rows + num_seqs, 1
    if only_decodes:
        worth = triton.cdiv(min(batch.max_seq_len, window or batch.max_seq_len), _MIN_KEYS_A_SPLIT.value)
        tiles, splits = num_seqs, max(1, min(_MAX_SPLITS, worth, _PROGRAMS_WANTED // (num_seqs * num_kv_heads)))

    output = parts = log_totals = torch.empty_like(query)
    if splits > 1:
        parts = query.new_empty(num_tokens, num_heads, splits, head_dim, dtype=torch.float32)
        log_totals = parts.new_empty(num_tokens, num_heads, splits)
    launch(
        attention_kernel,
        (tiles, num_kv_heads, splits),
        *(parts, log_totals, query, key_cache, value_cache),
        *(batch.query_start, batch.seq_lens, batch.block_tables, batch.table_rows),
        *(num_seqs, batch.block_tables.stride(0), head_dim**-0.5 * math.log2(math.e)),
        NUM_KV_HEADS=num_kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        WINDOW=window,
        TILE_ROWS=tiling.rows,
        TILE_KEYS=tiling.keys,
        ONLY_DECODES=only_decodes,
        SPLITS=splits > 1,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        # Left to itself, the assembler spills a few of FP8's registers to fit more programs on a multiprocessor.
        maxnreg=_MAX_REGISTERS if is_fp8 else None,
        **dims,
    )
    if splits > 1:
        grid = (num_tokens * num_heads,)
        launch(merge_kernel, grid, output, parts, log_totals, splits, MAX_SPLITS=_MAX_SPLITS, num_warps=8, **dims)
    return output
