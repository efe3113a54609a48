"""Attention for one token, straight from the cache. It waits for memory, so it fetches ahead while it computes.

A head's dimensions lie along the lanes, and four query heads share each key that is read.
"""

import math

import numpy as np

from testbed.kernels.cpu import simd
from testbed.kernels.cpu.attend_prompt import NO_PEAK, TILE_KEYS, Scratch
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import LANES

_HEADS = 4
PLACES = 2 * TILE_KEYS


@helper
def _locate(
    places: np.ndarray, cache: np.ndarray, table: np.ndarray, kv_head: int, first_key: int, end_key: int
) -> None:
    """Where in the cache the keys of this tile and the next begin. Past the end, the last one stands in."""
    _, num_kv_heads, block_size, head_dim = cache.shape
    block, offset = divmod(first_key, block_size)
    count = min(PLACES, end_key - first_key)
    for key in range(count):
        places[key] = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        offset += 1
        if offset == block_size:
            block, offset = block + 1, 0
    places[count:] = places[count - 1]


@helper
def _score(s: Scratch, places: np.ndarray, key_cache: np.ndarray, value_cache: np.ndarray, num_keys: int) -> None:
    head_dim, scores = key_cache.shape[3], s.scores
    for key in range(num_keys):
        sum0 = sum1 = sum2 = sum3 = simd.splat(0.0)
        for dim in range(0, head_dim, LANES):
            simd.prefetch(value_cache, places[key] + dim)
            shared = simd.load(key_cache, places[key] + dim)
            sum0 = simd.multiply_add(simd.load(s.queries, dim), shared, sum0)
            sum1 = simd.multiply_add(simd.load(s.queries, head_dim + dim), shared, sum1)
            sum2 = simd.multiply_add(simd.load(s.queries, 2 * head_dim + dim), shared, sum2)
            sum3 = simd.multiply_add(simd.load(s.queries, 3 * head_dim + dim), shared, sum3)
        simd.store_sums(scores, key, TILE_KEYS, sum0, sum1, sum2, sum3)


@helper
def _softmax_step(s: Scratch, head: int, num_keys: int, head_dim: int) -> None:
    start, end = head * TILE_KEYS, (head + 1) * TILE_KEYS
    s.scores[start + num_keys : end] = -np.inf
    peaks = simd.splat(s.peak[head])
    for at in range(start, end, LANES):
        peaks = simd.maximum(peaks, simd.load(s.scores, at))
    peak = simd.max_of_lanes(peaks)
    if peak > s.peak[head]:
        decay = simd.exp2(simd.splat(s.peak[head] - peak))
        for at in range(head * head_dim, (head + 1) * head_dim, LANES):
            simd.store(s.mixed, at, simd.multiply(simd.load(s.mixed, at), decay))
        s.peak[head], s.total[head] = peak, s.total[head] * simd.max_of_lanes(decay)
    totals = simd.splat(0.0)
    for at in range(start, end, LANES):
        weights = simd.exp2(simd.subtract(simd.load(s.scores, at), simd.splat(peak)))
        simd.store(s.scores, at, weights)
        totals = simd.add(totals, weights)
    s.total[head] += simd.sum_of_lanes(totals)


@helper
def _mix(s: Scratch, places: np.ndarray, key_cache: np.ndarray, value_cache: np.ndarray, num_keys: int) -> None:
    head_dim = key_cache.shape[3]
    for dim in range(0, head_dim, LANES):
        sum0, sum1 = simd.load(s.mixed, dim), simd.load(s.mixed, head_dim + dim)
        sum2, sum3 = simd.load(s.mixed, 2 * head_dim + dim), simd.load(s.mixed, 3 * head_dim + dim)
        for key in range(num_keys):
            simd.prefetch(key_cache, places[np.uintp(TILE_KEYS + key)] + dim)
            shared = simd.load(value_cache, places[key] + dim)
            sum0 = simd.multiply_add(simd.broadcast(s.scores, key), shared, sum0)
            sum1 = simd.multiply_add(simd.broadcast(s.scores, TILE_KEYS + key), shared, sum1)
            sum2 = simd.multiply_add(simd.broadcast(s.scores, 2 * TILE_KEYS + key), shared, sum2)
            sum3 = simd.multiply_add(simd.broadcast(s.scores, 3 * TILE_KEYS + key), shared, sum3)
        simd.store(s.mixed, dim, sum0)
        simd.store(s.mixed, head_dim + dim, sum1)
        simd.store(s.mixed, 2 * head_dim + dim, sum2)
        simd.store(s.mixed, 3 * head_dim + dim, sum3)


@helper
def attend_token(
    s: Scratch,
    places: np.ndarray,
    output: np.ndarray,
    query: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    table: np.ndarray,
    kv_head: int,
    position: int,
    reach: int,
) -> None:
    """`query` and `output` are `[num_heads, head_dim]`, and `head_dim` is a multiple of LANES."""
    num_heads, head_dim = query.shape
    group, scale_log2 = num_heads // key_cache.shape[1], simd.splat(math.log2(math.e) / math.sqrt(head_dim))
    for first in range(kv_head * group, (kv_head + 1) * group, _HEADS):
        count = min(_HEADS, (kv_head + 1) * group - first)
        # Spare heads are copies of the last.
        for head in range(_HEADS):
            for dim in range(0, head_dim, LANES):
                own = simd.load(query, (first + min(head, count - 1)) * head_dim + dim)
                simd.store(s.queries, head * head_dim + dim, simd.multiply(own, scale_log2))
                simd.store(s.mixed, head * head_dim + dim, simd.splat(0.0))
            s.peak[head], s.total[head] = NO_PEAK, 0.0
        for first_key in range(max(0, position - reach + 1), position + 1, TILE_KEYS):
            num_keys = min(TILE_KEYS, position + 1 - first_key)
            _locate(places, key_cache, table, kv_head, first_key, position + 1)
            _score(s, places, key_cache, value_cache, num_keys)
            for head in range(count):
                _softmax_step(s, head, num_keys, head_dim)
            _mix(s, places, key_cache, value_cache, num_keys)
        for head in range(count):
            share = simd.splat(1 / s.total[head])
            for dim in range(0, head_dim, LANES):
                simd.store(
                    output,
                    (first + head) * head_dim + dim,
                    simd.multiply(simd.load(s.mixed, head * head_dim + dim), share),
                )
