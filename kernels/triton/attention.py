"""Paged attention with an online softmax, for batches that mix prefills and decodes.

A *row* is one query head of one token. The rows of a sequence that share a KV head are cut into tiles,
so a key is loaded once for its whole group, and even a decode is a matrix product for the tensor cores.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.interface import AttentionBatch

_MIN_DOT_SIZE = 16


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


# These two change from step to step, and specialising on them would compile again in the middle of a run.
@triton.jit(do_not_specialize=["num_seqs", "table_stride"])
def attention_kernel(
    output: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    query_start: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    num_seqs: tl.tensor,
    table_stride: tl.tensor,
    query_token_stride: tl.tensor,
    scale_log2: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """One program takes one tile of rows, for one KV head, through all the keys that it may see."""
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    seq = _sequence_of(tile, query_start, num_seqs, GROUP, TILE_ROWS)
    first_token = tl.load(query_start + seq)
    query_len = tl.load(query_start + seq + 1) - first_token
    first_row = (tile - _first_tile(query_start, seq, GROUP, TILE_ROWS)) * TILE_ROWS
    if first_row >= query_len * GROUP:
        return

    rows = first_row + tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    tokens = (first_token + rows // GROUP).to(tl.int64)[:, None]
    columns = (kv_head * GROUP + rows % GROUP)[:, None] * HEAD_DIM + dims
    is_query = (rows < query_len * GROUP)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(query + tokens * query_token_stride + columns, is_query, other=0.0)

    seq_len = tl.load(seq_lens + seq)
    row_positions = seq_len - query_len + rows // GROUP
    num_keys = tl.minimum(seq_len, seq_len - query_len + (first_row + TILE_ROWS - 1) // GROUP + 1)
    table = block_tables + seq.to(tl.int64) * table_stride

    peak = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    mixed = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    for first_key in range(0, num_keys, TILE_KEYS):
        positions = first_key + tl.arange(0, TILE_KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, positions < num_keys, other=0).to(tl.int64)
        cache_rows = (blocks * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = cache_rows[:, None] * HEAD_DIM + dims
        # Unwritten slots are never loaded, since a weight of zero would not cancel a NaN.
        is_written = (positions < num_keys)[:, None] & (dims < HEAD_DIM)
        keys = tl.load(key_cache + offsets, is_written, other=0.0)
        values = tl.load(value_cache + offsets, is_written, other=0.0)

        # "ieee" keeps float32 from being rounded to TF32. It does not affect 16-bit inputs.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale_log2
        scores = tl.where(positions[None, :] <= row_positions[:, None], scores, float("-inf"))
        # Every row sees key 0, so the peak is finite from the first pass on.
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores - new_peak[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    result = (mixed / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + tokens * (NUM_KV_HEADS * GROUP * HEAD_DIM) + columns, result, is_query)


class _Tiling(NamedTuple):
    rows: int
    keys: int
    num_warps: int


def _choose_tiling(max_rows: int, head_bytes: int) -> _Tiling:
    """Small tiles for decodes and large for prefills, all within the 99 KiB of the smaller Ampere cards."""
    if max_rows <= _MIN_DOT_SIZE:
        return _Tiling(rows=_MIN_DOT_SIZE, keys=max(_MIN_DOT_SIZE, min(64, 16_384 // head_bytes)), num_warps=4)
    # Wider heads leave fewer registers for the scores.
    if head_bytes <= 256:
        return _Tiling(rows=64, keys=64 if head_bytes <= 128 else 32, num_warps=4)
    return _Tiling(rows=64 if head_bytes <= 512 else 32, keys=16, num_warps=8)


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, scale: float
) -> Tensor:
    num_tokens, num_heads, head_dim = query.shape
    _, num_kv_heads, block_size, _ = key_cache.shape
    num_seqs = len(batch.seq_lens)
    group = num_heads // num_kv_heads
    padded_dim = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))
    tiling = _choose_tiling(batch.max_query_len * group, padded_dim * query.element_size())

    output = query.new_empty(query.shape)
    with torch.cuda.device_of(query):  # Triton launches on the current GPU, wherever the tensors are.
        attention_kernel[(num_tokens * group // tiling.rows + num_seqs, num_kv_heads)](
            output,
            query,
            key_cache,
            value_cache,
            batch.query_start,
            batch.seq_lens,
            batch.block_tables,
            num_seqs,
            batch.block_tables.stride(0),
            query.stride(0),
            scale * math.log2(math.e),
            NUM_KV_HEADS=num_kv_heads,
            GROUP=group,
            BLOCK_SIZE=block_size,
            HEAD_DIM=head_dim,
            PADDED_DIM=padded_dim,
            TILE_ROWS=tiling.rows,
            TILE_KEYS=tiling.keys,
            num_warps=tiling.num_warps,
            num_stages=2,
            enable_fp_fusion=True,  # Triton warns that its default is about to change.
        )
    return output
