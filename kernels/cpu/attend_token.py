"""Attention for one token, straight from the cache. It waits for memory, so it fetches ahead while it computes.

A head's dimensions lie along the lanes, and four query heads share each key that is read.
"""

import math

import numpy as np

from testbed.kernels.cpu import pairing, simd
from testbed.kernels.cpu.attend_prompt import NO_PEAK, TILE_KEYS, Scratch
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import LANES

_HEADS = 4
PLACES = 2 * TILE_KEYS
# Nothing else fetches the keys of a first tile, and mixing is over too soon to fetch all of a later one's.
_KEYS_AHEAD = 16


@helper
def _locate(
    places: np.ndarray, cache: np.ndarray, table: np.ndarray, kv_head: int, first_key: int, end_key: int
) -> None:
    """Where in the cache the keys of this tile and the next begin. Past the end, the last one stands in."""
    _, num_kv_heads, block_size, head_dim = cache.shape
    block, offset = divmod(first_key, block_size)
    key, count = 0, min(PLACES, end_key - first_key)
    while key < count:
        start = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        run = min(block_size - offset, count - key)
        for at in range(run):
            places[np.uintp(key + at)] = start + at * head_dim
        key, block, offset = key + run, block + 1, 0
    places[count:] = places[count - 1]


@helper
def _score(s: Scratch, places: np.ndarray, key_cache: np.ndarray, value_cache: np.ndarray, num_keys: int) -> None:
    head_dim, scores, queries, span = key_cache.shape[3], s.scores, s.queries, pairing.per_lane(key_cache)
    for key in range(num_keys):
        sum0 = sum1 = sum2 = sum3 = simd.splat(0.0)
        for lane in range(0, head_dim // span, LANES):
            place, later = places[np.uintp(key)] + span * lane, places[np.uintp(key + _KEYS_AHEAD)] + span * lane
            for at in range(span):
                simd.prefetch(value_cache, place + at * LANES)
                simd.prefetch(key_cache, later + at * LANES)
            shared = pairing.along(key_cache, place)
            sum0 = pairing.multiply_add(shared, simd.load(queries, lane), sum0, key_cache)
            sum1 = pairing.multiply_add(shared, simd.load(queries, head_dim + lane), sum1, key_cache)
            sum2 = pairing.multiply_add(shared, simd.load(queries, 2 * head_dim + lane), sum2, key_cache)
            sum3 = pairing.multiply_add(shared, simd.load(queries, 3 * head_dim + lane), sum3, key_cache)
        simd.store_sums(scores, key, TILE_KEYS, sum0, sum1, sum2, sum3)


@helper
def _softmax_step(s: Scratch, head: int, num_keys: int, cache: np.ndarray) -> None:
    start, end, head_dim = head * TILE_KEYS, (head + 1) * TILE_KEYS, cache.shape[3]
    scale = simd.splat(math.log2(math.e) / math.sqrt(head_dim))
    s.scores[start + num_keys : end] = -np.inf
    peaks = simd.splat(s.peak[head])
    for at in range(start, end, LANES):
        peaks = simd.maximum(peaks, simd.multiply(simd.load(s.scores, at), scale))
    peak = simd.max_of_lanes(peaks)
    if peak > s.peak[head]:
        decay = simd.exp2(simd.splat(s.peak[head] - peak))
        for at in range(head * head_dim, (head + 1) * head_dim, LANES):
            simd.store(s.mixed, at, simd.multiply(simd.load(s.mixed, at), decay))
        s.peak[head], s.total[head] = peak, s.total[head] * simd.max_of_lanes(decay)
    totals = simd.splat(0.0)
    for at in range(start, end, LANES):
        weights = simd.exp2(simd.subtract(simd.multiply(simd.load(s.scores, at), scale), simd.splat(peak)))
        pairing.store(s.scores, start, at - start, weights, cache)
        totals = simd.add(totals, weights)
    s.total[head] += simd.sum_of_lanes(totals)


@helper
def _mix(s: Scratch, places: np.ndarray, key_cache: np.ndarray, value_cache: np.ndarray, num_keys: int) -> None:
    head_dim, weights, span = key_cache.shape[3], s.scores, pairing.per_lane(key_cache)
    for dim in range(0, head_dim, LANES):
        sum0, sum1 = simd.load(s.mixed, dim), simd.load(s.mixed, head_dim + dim)
        sum2, sum3 = simd.load(s.mixed, 2 * head_dim + dim), simd.load(s.mixed, 3 * head_dim + dim)
        for at in range(-(-num_keys // span)):
            for later in range(span):
                simd.prefetch(key_cache, places[np.uintp(TILE_KEYS + span * at + later)] + dim)
            shared = pairing.across(
                value_cache, places[np.uintp(span * at)] + dim, places[np.uintp(span * at + 1)] + dim
            )
            sum0 = pairing.multiply_add(shared, simd.broadcast(weights, at), sum0, key_cache)
            sum1 = pairing.multiply_add(shared, simd.broadcast(weights, TILE_KEYS + at), sum1, key_cache)
            sum2 = pairing.multiply_add(shared, simd.broadcast(weights, 2 * TILE_KEYS + at), sum2, key_cache)
            sum3 = pairing.multiply_add(shared, simd.broadcast(weights, 3 * TILE_KEYS + at), sum3, key_cache)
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
    """`query` and `output` are `[num_heads, head_dim]`, and a head fills whole vectors of factors."""
    num_heads, head_dim = query.shape
    group = num_heads // key_cache.shape[1]
    for first in range(kv_head * group, (kv_head + 1) * group, _HEADS):
        count = min(_HEADS, (kv_head + 1) * group - first)
        # Spare heads are copies of the last.
        for head in range(_HEADS):
            for dim in range(0, head_dim, LANES):
                own = simd.load(query, (first + min(head, count - 1)) * head_dim + dim)
                pairing.store(s.queries, head * head_dim, dim, own, key_cache)
                simd.store(s.mixed, head * head_dim + dim, simd.splat(0.0))
            s.peak[head], s.total[head] = NO_PEAK, 0.0
        for first_key in range(max(0, position - reach + 1), position + 1, TILE_KEYS):
            num_keys = min(TILE_KEYS, position + 1 - first_key)
            _locate(places, key_cache, table, kv_head, first_key, position + 1)
            _score(s, places, key_cache, value_cache, num_keys)
            for head in range(count):
                _softmax_step(s, head, num_keys, key_cache)
            _mix(s, places, key_cache, value_cache, num_keys)
        for head in range(count):
            share = simd.splat(1 / s.total[head])
            for dim in range(0, head_dim, LANES):
                simd.store(
                    output,
                    (first + head) * head_dim + dim,
                    simd.multiply(simd.load(s.mixed, head * head_dim + dim), share),
                )
