"""Paged attention with an online softmax, for batches that mix prefills and decodes.

A *row* is one query head of one token. A job takes a tile of the rows that share a KV head through the
context, a tile of keys at a time. Keys and values are gathered into float32 scratch that stays in the
processor's cache, so the arithmetic is two small dense products, whatever the dtype and the block size.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from testbed.errors import InputError
from testbed.kernels.cpu import simd
from testbed.kernels.cpu.simd import LANES, SQUARE
from testbed.kernels.cpu.threads import match_torch_threads
from testbed.kernels.interface import AttentionBatch

_TILE_ROWS = 128
_TILE_KEYS = 64
_ROWS_AT_ONCE = 4

# The helpers own no memory. Without Numba's runtime (_nrt) they skip its atomic reference counts.
_helper = njit(error_model="numpy", no_cpython_wrapper=True, _nrt=False)


class _Scratch(NamedTuple):
    """One thread's float32 tiles, row-major and flat. `width` is the head size, padded to whole vectors."""

    width: int
    queries: np.ndarray  # [rows, width]
    gathered: np.ndarray  # [keys, width]: first the keys, then the values
    keys_by_dim: np.ndarray  # [width, keys]
    scores: np.ndarray  # [rows, keys]: first the scores, then the weights
    mixed: np.ndarray  # [rows, width]: the weighted sum of values so far
    peak: np.ndarray  # [rows]: the largest score so far
    total: np.ndarray  # [rows]: the sum of weights so far


@_helper
def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@njit(no_cpython_wrapper=True)
def _new_scratch(head_dim: int) -> _Scratch:
    width = _round_up(head_dim, LANES)
    row_tile, key_tile = _TILE_ROWS * width, _TILE_KEYS * width
    memory = np.zeros(2 * (row_tile + key_tile) + _TILE_ROWS * (_TILE_KEYS + 2) + 16, np.float32)
    memory = memory[-np.intp(memory.ctypes.data) % 64 // 4 :]  # No vector may straddle two cache lines.
    queries, mixed, memory = memory[:row_tile], memory[row_tile : 2 * row_tile], memory[2 * row_tile :]
    gathered, by_dim, memory = memory[:key_tile], memory[key_tile : 2 * key_tile], memory[2 * key_tile :]
    peak, total, scores = memory[:_TILE_ROWS], memory[_TILE_ROWS : 2 * _TILE_ROWS], memory[2 * _TILE_ROWS :]
    return _Scratch(width, queries, gathered, by_dim, scores, mixed, peak, total)


@_helper
def _gather(s: _Scratch, cache: np.ndarray, table: np.ndarray, kv_head: int, first_key: int, num_keys: int) -> None:
    _, num_kv_heads, block_size, head_dim = cache.shape
    in_vectors = head_dim - head_dim % SQUARE
    block, offset = divmod(first_key, block_size)
    for key in range(num_keys):
        source = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        for dim in range(0, in_vectors, SQUARE):
            simd.widen(s.gathered, key * s.width + dim, cache, source + dim, SQUARE)
        for dim in range(in_vectors, head_dim):
            simd.widen(s.gathered, key * s.width + dim, cache, source + dim, 1)
        offset += 1
        if offset == block_size:
            block, offset = block + 1, 0


@_helper
def _product(
    out: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    num_rows: int,
    depth: int,
    left_width: int,
    width: int,
    accumulate: bool,
) -> None:
    """Set `out[rows, width]` to `left[rows, :depth] @ right[:depth, width]`, or add that to it.

    The rows are rounded up to a multiple of four. The extra ones work on stale scratch and are never read.
    """
    for row in range(0, num_rows, _ROWS_AT_ONCE):
        for column in range(0, width, LANES):
            at = row * width + column
            sum0 = sum1 = sum2 = sum3 = simd.splat(0.0)
            if accumulate:
                sum0, sum1 = simd.load(out, at), simd.load(out, at + width)
                sum2, sum3 = simd.load(out, at + 2 * width), simd.load(out, at + 3 * width)
            for k in range(depth):
                shared = simd.load(right, k * width + column)
                factor = row * left_width + k
                sum0 = simd.multiply_add(simd.broadcast(left, factor), shared, sum0)
                sum1 = simd.multiply_add(simd.broadcast(left, factor + left_width), shared, sum1)
                sum2 = simd.multiply_add(simd.broadcast(left, factor + 2 * left_width), shared, sum2)
                sum3 = simd.multiply_add(simd.broadcast(left, factor + 3 * left_width), shared, sum3)
            simd.store(out, at, sum0)
            simd.store(out, at + width, sum1)
            simd.store(out, at + 2 * width, sum2)
            simd.store(out, at + 3 * width, sum3)


@_helper
def _softmax_step(s: _Scratch, row: int, num_visible: int) -> None:
    """Turn a row's scores into weights, and scale what it has summed so far to the new peak."""
    start, end = row * _TILE_KEYS, (row + 1) * _TILE_KEYS
    for at in range(start + max(num_visible, 0), end):
        s.scores[at] = -np.inf
    peaks = simd.splat(s.peak[row])
    for at in range(start, end, LANES):
        peaks = simd.maximum(peaks, simd.load(s.scores, at))
    peak = simd.max_of_lanes(peaks)  # Finite, since every row sees key 0.

    if peak > s.peak[row]:
        decay = np.exp2(s.peak[row] - peak)
        for at in range(row * s.width, (row + 1) * s.width, LANES):
            simd.store(s.mixed, at, simd.multiply(simd.load(s.mixed, at), simd.splat(decay)))
        s.total[row] *= decay
        s.peak[row] = peak

    totals = simd.splat(0.0)
    for at in range(start, end, LANES):
        weights = simd.exp2(simd.add(simd.load(s.scores, at), simd.splat(-peak)))
        simd.store(s.scores, at, weights)
        totals = simd.add(totals, weights)
    s.total[row] += simd.sum_of_lanes(totals)


@_helper
def _attend_tile(
    s: _Scratch,
    output: np.ndarray,
    query: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    table: np.ndarray,
    kv_head: int,
    first_position: int,
    scale_log2: float,
) -> None:
    """`query` and `output` hold just the tile's tokens, of which the first is at `first_position`."""
    num_tokens, num_heads, head_dim = query.shape
    group = num_heads // key_cache.shape[1]
    num_rows = num_tokens * group
    for row in range(num_rows):
        source = query[row // group, kv_head * group + row % group]
        queries, mixed = s.queries[row * s.width :], s.mixed[row * s.width :]
        for dim in range(head_dim):
            queries[dim] = source[dim] * scale_log2
            mixed[dim] = 0.0
        s.peak[row], s.total[row] = -np.inf, 0.0

    context_len = first_position + num_tokens
    for first_key in range(0, context_len, _TILE_KEYS):
        num_keys = min(_TILE_KEYS, context_len - first_key)
        _gather(s, key_cache, table, kv_head, first_key, num_keys)
        for key in range(0, num_keys, SQUARE):
            for dim in range(0, head_dim, SQUARE):
                simd.transpose_square(
                    s.keys_by_dim,
                    dim * _TILE_KEYS + key,
                    _TILE_KEYS,
                    s.gathered,
                    key * s.width + dim,
                    s.width,
                )
        _product(s.scores, s.queries, s.keys_by_dim, num_rows, head_dim, s.width, _TILE_KEYS, False)
        for token in range(num_tokens):
            for row in range(token * group, (token + 1) * group):
                _softmax_step(s, row, first_position + token + 1 - first_key)
        _gather(s, value_cache, table, kv_head, first_key, num_keys)
        _product(s.mixed, s.scores, s.gathered, num_rows, num_keys, _TILE_KEYS, s.width, True)

    for row in range(num_rows):
        target, mixed = output[row // group, kv_head * group + row % group], s.mixed[row * s.width :]
        total = s.total[row]
        for dim in range(head_dim):
            target[dim] = mixed[dim] / total


@njit(parallel=True, nogil=True, cache=True, error_model="numpy")
def attention_kernel(
    output: np.ndarray,
    query: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    query_start: np.ndarray,
    seq_lens: np.ndarray,
    block_tables: np.ndarray,
    scale_log2: float,
    num_threads: int,
) -> None:
    _, num_heads, head_dim = query.shape
    num_kv_heads = key_cache.shape[1]
    tile_tokens = _TILE_ROWS // (num_heads // num_kv_heads)
    for thread in prange(num_threads):
        scratch = _new_scratch(head_dim)
        # Neighbouring jobs cost about the same, so dealing them out in turn balances the threads.
        job = 0
        for seq in range(len(seq_lens)):
            seq_end = query_start[seq + 1]
            for start in range(query_start[seq], seq_end, tile_tokens):
                end = min(start + tile_tokens, seq_end)
                for kv_head in range(num_kv_heads):
                    if job % num_threads == thread:
                        _attend_tile(
                            scratch,
                            output[start:end],
                            query[start:end],
                            key_cache,
                            value_cache,
                            block_tables[seq],
                            kv_head,
                            seq_lens[seq] - (seq_end - start),
                            scale_log2,
                        )
                    job += 1


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, scale: float
) -> Tensor:
    if query.shape[1] > _TILE_ROWS * key_cache.shape[1]:
        raise InputError(
            f"The cpu attention back end takes at most {_TILE_ROWS} query heads for each KV head. "
            "Pass --attention-backend reference."
        )
    storage = simd.STORAGE_DTYPES[key_cache.dtype]
    output = torch.empty(query.shape, dtype=torch.float32)
    attention_kernel(
        output.numpy(),
        query.float().contiguous().numpy(),
        key_cache.view(storage).numpy(),
        value_cache.view(storage).numpy(),
        batch.query_start.numpy(),
        batch.seq_lens.numpy(),
        batch.block_tables.contiguous().numpy(),
        scale * math.log2(math.e),
        match_torch_threads(),
    )
    return output.to(query.dtype)
