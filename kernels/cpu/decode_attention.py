"""Attention for one token, straight from the cache. It is bound by memory, so it prefetches while it computes.

A head's dimensions lie along the lanes of a vector, and four query heads share each key that is read. The context is
taken in *tiles* of TILE_KEYS keys. Scoring a tile prefetches its values, and summing those prefetches the next keys.

Indices are cast to `np.uintp` to spare Numba's test for a negative one.
"""

import math

import numpy as np

from testbed.kernels.cpu import pairing, simd
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import LANES
from testbed.kernels.cpu.prefill_attention import INITIAL_MAX, TILE_KEYS, Scratch

_HEADS_AT_ONCE = 4
# Offsets are kept for this tile's keys and the next one's.
NUM_KEY_OFFSETS = 2 * TILE_KEYS
# Scoring prefetches keys too. Nothing else fetches those of a first tile, and summing the values is over too soon to
# fetch all of a later one's.
_KEYS_AHEAD = 16


@helper
def _locate_keys(
    key_offsets: np.ndarray, cache: np.ndarray, table: np.ndarray, kv_head: int, first_key: int, end_key: int
) -> None:
    """Sets where in the cache each key of this tile and the next begins. Past the end, the last key stands in."""
    _, num_kv_heads, block_size, head_dim = cache.shape
    block, offset = divmod(first_key, block_size)
    key = 0
    count = min(NUM_KEY_OFFSETS, end_key - first_key)
    while key < count:
        start = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        keys_in_block = min(block_size - offset, count - key)
        for i in range(keys_in_block):
            key_offsets[np.uintp(key + i)] = start + i * head_dim
        key += keys_in_block
        block += 1
        offset = 0
    key_offsets[count:] = key_offsets[count - 1]


@helper
def _score(
    scratch: Scratch, key_offsets: np.ndarray, key_cache: np.ndarray, value_cache: np.ndarray, num_keys: int, heads: int
) -> None:
    """Sets the scores of up to four `heads` against a tile of keys, as `[heads, TILE_KEYS]`."""
    head_dim = key_cache.shape[3]
    scores = scratch.scores
    queries = scratch.queries
    per_lane = pairing.per_lane(key_cache)
    for key in range(num_keys):
        sum0 = sum1 = sum2 = sum3 = simd.splat(0.0)
        for lane in range(0, head_dim // per_lane, LANES):
            offset = key_offsets[np.uintp(key)] + per_lane * lane
            offset_ahead = key_offsets[np.uintp(key + _KEYS_AHEAD)] + per_lane * lane
            for i in range(per_lane):
                simd.prefetch(value_cache, offset + i * LANES)
                simd.prefetch(key_cache, offset_ahead + i * LANES)
            key_part = pairing.load_along(key_cache, offset)
            sum0 = pairing.multiply_add(key_part, simd.load(queries, lane), sum0, key_cache)
            sum1 = pairing.multiply_add(key_part, simd.load(queries, head_dim + lane), sum1, key_cache)
            sum2 = pairing.multiply_add(key_part, simd.load(queries, 2 * head_dim + lane), sum2, key_cache)
            if heads == _HEADS_AT_ONCE:
                sum3 = pairing.multiply_add(key_part, simd.load(queries, 3 * head_dim + lane), sum3, key_cache)
        simd.store_sums(scores, key, TILE_KEYS, sum0, sum1, sum2, sum3)


@helper
def _softmax_step(scratch: Scratch, head: int, num_keys: int, cache: np.ndarray) -> None:
    """Turns one head's scores into weights, and rescales its earlier sums if the maximum has risen."""
    start = head * TILE_KEYS
    end = (head + 1) * TILE_KEYS
    head_dim = cache.shape[3]
    scale = simd.splat(math.log2(math.e) / math.sqrt(head_dim))
    scratch.scores[start + num_keys : end] = -np.inf
    lane_max = simd.splat(scratch.row_max[head])
    for i in range(start, end, LANES):
        lane_max = simd.maximum(lane_max, simd.multiply(simd.load(scratch.scores, i), scale))
    new_max = simd.max_of_lanes(lane_max)
    if new_max > scratch.row_max[head]:
        decay = simd.exp2(simd.splat(scratch.row_max[head] - new_max))
        for i in range(head * head_dim, (head + 1) * head_dim, LANES):
            simd.store(scratch.acc, i, simd.multiply(simd.load(scratch.acc, i), decay))
        decayed_sum = scratch.row_sum[head] * simd.max_of_lanes(decay)
        scratch.row_max[head] = new_max
        scratch.row_sum[head] = decayed_sum
    lane_sums = simd.splat(0.0)
    for i in range(start, end, LANES):
        weights = simd.exp2(simd.subtract(simd.multiply(simd.load(scratch.scores, i), scale), simd.splat(new_max)))
        pairing.store(scratch.scores, start, i - start, weights, cache)
        lane_sums = simd.add(lane_sums, weights)
    scratch.row_sum[head] += simd.sum_of_lanes(lane_sums)


@helper
def _add_values(
    scratch: Scratch, key_offsets: np.ndarray, key_cache: np.ndarray, value_cache: np.ndarray, num_keys: int, heads: int
) -> None:
    """Adds a tile's weighted values to the sums of up to four `heads`."""
    head_dim = key_cache.shape[3]
    weights = scratch.scores
    per_lane = pairing.per_lane(key_cache)
    for dim in range(0, head_dim, LANES):
        sum0 = simd.load(scratch.acc, dim)
        sum1 = simd.load(scratch.acc, head_dim + dim)
        sum2 = simd.load(scratch.acc, 2 * head_dim + dim)
        sum3 = simd.load(scratch.acc, 3 * head_dim + dim)
        # Each turn takes one token, or two if a lane holds a pair.
        for i in range(-(-num_keys // per_lane)):
            for j in range(per_lane):
                simd.prefetch(key_cache, key_offsets[np.uintp(TILE_KEYS + per_lane * i + j)] + dim)
            offset = key_offsets[np.uintp(per_lane * i)] + dim
            partner_offset = key_offsets[np.uintp(per_lane * i + 1)] + dim
            value_part = pairing.load_across(value_cache, offset, partner_offset)
            sum0 = pairing.multiply_add(value_part, simd.broadcast(weights, i), sum0, key_cache)
            sum1 = pairing.multiply_add(value_part, simd.broadcast(weights, TILE_KEYS + i), sum1, key_cache)
            sum2 = pairing.multiply_add(value_part, simd.broadcast(weights, 2 * TILE_KEYS + i), sum2, key_cache)
            if heads == _HEADS_AT_ONCE:
                sum3 = pairing.multiply_add(value_part, simd.broadcast(weights, 3 * TILE_KEYS + i), sum3, key_cache)
        simd.store(scratch.acc, dim, sum0)
        simd.store(scratch.acc, head_dim + dim, sum1)
        simd.store(scratch.acc, 2 * head_dim + dim, sum2)
        simd.store(scratch.acc, 3 * head_dim + dim, sum3)


@helper
def attend_decode(
    scratch: Scratch,
    key_offsets: np.ndarray,
    output: np.ndarray,
    query: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    table: np.ndarray,
    kv_head: int,
    position: int,
    window: int,
) -> None:
    """Computes the attention of the token at `position` to its last `window` keys, for one KV head's query heads.

    `query` and `output` are `[num_heads, head_dim]`, and a head must fill whole vectors of factors.
    """
    num_heads, head_dim = query.shape
    group = num_heads // key_cache.shape[1]
    for first_head in range(kv_head * group, (kv_head + 1) * group, _HEADS_AT_ONCE):
        heads_in_use = min(_HEADS_AT_ONCE, (kv_head + 1) * group - first_head)
        # Spare heads are copies of the last. The kernels skip only the fourth.
        for head in range(_HEADS_AT_ONCE):
            for dim in range(0, head_dim, LANES):
                query_part = simd.load(query, (first_head + min(head, heads_in_use - 1)) * head_dim + dim)
                pairing.store(scratch.queries, head * head_dim, dim, query_part, key_cache)
                simd.store(scratch.acc, head * head_dim + dim, simd.splat(0.0))
            scratch.row_max[head] = INITIAL_MAX
            scratch.row_sum[head] = 0.0

        for first_key in range(max(0, position - window + 1), position + 1, TILE_KEYS):
            num_keys = min(TILE_KEYS, position + 1 - first_key)
            _locate_keys(key_offsets, key_cache, table, kv_head, first_key, position + 1)
            _score(scratch, key_offsets, key_cache, value_cache, num_keys, heads_in_use)
            for head in range(heads_in_use):
                _softmax_step(scratch, head, num_keys, key_cache)
            _add_values(scratch, key_offsets, key_cache, value_cache, num_keys, heads_in_use)

        for head in range(heads_in_use):
            inverse_sum = simd.splat(1 / scratch.row_sum[head])
            for dim in range(0, head_dim, LANES):
                target = (first_head + head) * head_dim + dim
                simd.store(output, target, simd.multiply(simd.load(scratch.acc, head * head_dim + dim), inverse_sum))
