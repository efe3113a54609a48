"""Attention for several tokens of one sequence and one KV head.

A *row* is one query head of one token, and a *tile* is up to TILE_ROWS of them. A *strip* is LANES rows, one in each
lane of a vector. So the softmax needs no sum across lanes, and keys and values are read as they are stored.

The context is taken TILE_KEYS keys at a time. Those keys and their values are gathered from their blocks once, which
leaves each strip two small dense products, whatever the block size. The products are in float32, unless the cache is
bfloat16 and the processor multiplies pairs of that (see `pairing.py`).
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from testbed.kernels.cpu import pairing, simd
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import LANES
from testbed.kernels.cpu.simd import CONVERT_WIDTH
from testbed.kernels.cpu.tiles import multiply_strided
from testbed.kernels.cpu.transposing import transpose

TILE_ROWS = 192
TILE_KEYS = 64
# The largest score before there is any. It is finite, so that a row that sees none of a tile's keys gives zeros, and
# not NaN.
INITIAL_MAX = -1e30


class Scratch(NamedTuple):
    """One thread's working memory, as flat arrays."""

    queries: np.ndarray  # [strips, head_dim, LANES]
    acc: np.ndarray  # [strips, head_dim, LANES]: the weighted sum of values so far
    row_max: np.ndarray  # [rows]: the largest score so far
    row_sum: np.ndarray  # [rows]: the sum of weights so far
    positions: np.ndarray  # [rows]: of each row's token, counted from the tile's first
    scores: np.ndarray  # [keys, LANES]: first the scores, then the weights
    keys: np.ndarray  # [keys, head_dim]
    values: np.ndarray  # [keys, head_dim]


@njit(no_cpython_wrapper=True)
def new_scratch(head_dim: int) -> Scratch:
    """Cuts all of a thread's arrays from one allocation."""
    queries_size = TILE_ROWS * head_dim
    keys_size = TILE_KEYS * head_dim
    scores_size = TILE_KEYS * LANES
    memory = np.empty(2 * (queries_size + keys_size) + 3 * TILE_ROWS + scores_size + 16, np.float32)
    # It starts on a cache line, since no vector may straddle two. The 16 spare floats allow for that.
    memory = memory[-np.intp(memory.ctypes.data) % 64 // 4 :]
    softmax_state = memory[2 * queries_size :]
    gathered = memory[2 * queries_size + 3 * TILE_ROWS + scores_size :]
    row_max = softmax_state[:TILE_ROWS]
    row_sum = softmax_state[TILE_ROWS : 2 * TILE_ROWS]
    positions = softmax_state[2 * TILE_ROWS : 3 * TILE_ROWS]
    return Scratch(
        memory[:queries_size],
        memory[queries_size : 2 * queries_size],
        row_max,
        row_sum,
        positions,
        softmax_state[3 * TILE_ROWS :],
        gathered[:keys_size],
        gathered[keys_size:],
    )


@helper
def _copy_scaled(target: np.ndarray, source: np.ndarray, factor: float) -> None:
    vectors_end = len(source) - len(source) % LANES
    for i in range(0, vectors_end, LANES):
        simd.store(target, i, simd.multiply(simd.load(source, i), simd.splat(factor)))
    for i in range(vectors_end, len(source)):
        target[i] = source[i] * factor


@helper
def _gather(
    target: np.ndarray, cache: np.ndarray, table: np.ndarray, kv_head: int, first_key: int, num_keys: int
) -> None:
    """Copies a run of one head's keys, or values, out of their blocks and into float32."""
    _, num_kv_heads, block_size, head_dim = cache.shape
    block, offset = divmod(first_key, block_size)
    done = 0
    while done < num_keys * head_dim:
        source = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        count = min((block_size - offset) * head_dim, num_keys * head_dim - done)
        for i in range(0, count - count % CONVERT_WIDTH, CONVERT_WIDTH):
            simd.widen(target, done + i, cache, source + i, CONVERT_WIDTH)
        for i in range(count - count % CONVERT_WIDTH, count):
            simd.widen(target, done + i, cache, source + i, 1)
        block += 1
        offset = 0
        done += count


@helper
def _gather_pairs(
    scratch: Scratch,
    caches: tuple[np.ndarray, np.ndarray],
    table: np.ndarray,
    kv_head: int,
    first_key: int,
    num_keys: int,
) -> None:
    """Copies a run of one head's keys and values out of their blocks, as two bfloat16 to a lane.

    A key's pairs are neighbouring dimensions, as they are stored. A value is paired with the next token's.
    """
    key_cache, value_cache = caches
    _, num_kv_heads, block_size, head_dim = key_cache.shape
    block, offset = divmod(first_key, block_size)
    previous = 0
    for key in range(num_keys):
        source = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        for dim in range(0, head_dim, 2 * LANES):
            simd.store(scratch.keys, (key * head_dim + dim) // 2, pairing.load_along(key_cache, source + dim))
        # Values are stored at the second of each pair. A last one without a partner is paired with itself.
        dims_to_store = head_dim if key % 2 or key == num_keys - 1 else 0
        for dim in range(0, dims_to_store, LANES):
            partner = previous if key % 2 else source
            pairs = pairing.load_across(value_cache, partner + dim, source + dim)
            simd.store(scratch.values, key // 2 * head_dim + dim, pairs)
        previous = source
        offset += 1
        if offset == block_size:
            block += 1
            offset = 0


@helper
def _pair_up(vectors: np.ndarray, first: int, count: int) -> None:
    """Packs an even `count` of float32 vectors into half as many of bfloat16 pairs, in place."""
    for pair in range(count // 2):
        i = first + 2 * pair * LANES
        simd.store(vectors, first + pair * LANES, simd.paired(simd.load(vectors, i), simd.load(vectors, i + LANES)))


@helper
def _score(scratch: Scratch, row: int, num_keys: int, cache: np.ndarray, is_paired: bool) -> None:
    """Sets the scores of the strip that begins at `row` against the gathered keys."""
    head_dim = cache.shape[3]
    keys = scratch.keys
    if is_paired:
        pairs = head_dim // 2
        multiply_strided(
            scratch.scores, 0, None, num_keys, keys, pairs, 1, scratch.queries, row * head_dim, pairs, cache
        )
    else:
        start = row * head_dim
        multiply_strided(scratch.scores, 0, None, num_keys, keys, head_dim, 1, scratch.queries, start, head_dim, keys)


@helper
def _accumulate(scratch: Scratch, row: int, num_keys: int, cache: np.ndarray, is_paired: bool) -> None:
    """Takes one step of the online softmax for the strip that begins at `row`.

    It turns the scores into weights, rescales the earlier sums to the new maximum, and adds the weighted values.
    """
    head_dim = cache.shape[3]
    scores = scratch.scores
    pairs = (num_keys + 1) // 2
    scale = math.log2(math.e) / math.sqrt(head_dim)
    old_max = simd.load(scratch.row_max, row)
    # Keys are taken two at a time, so an odd one out gets a partner with no weight.
    even_max = odd_max = simd.splat(-math.inf)
    if num_keys % 2:
        simd.store(scores, num_keys * LANES, even_max)
    for i in range(0, 2 * pairs * LANES, 2 * LANES):
        even_max = simd.maximum(even_max, simd.load(scores, i))
        odd_max = simd.maximum(odd_max, simd.load(scores, i + LANES))
    new_max = simd.maximum(old_max, simd.multiply(simd.maximum(even_max, odd_max), simd.splat(scale)))
    decay = simd.exp2(simd.subtract(old_max, new_max))
    shift = simd.subtract(simd.splat(0.0), new_max)

    row_sum = simd.multiply(simd.load(scratch.row_sum, row), decay)
    for i in range(0, 2 * pairs * LANES, 2 * LANES):
        first = pairing.exp2(simd.multiply_add(simd.load(scores, i), simd.splat(scale), shift), cache)
        second = pairing.exp2(simd.multiply_add(simd.load(scores, i + LANES), simd.splat(scale), shift), cache)
        row_sum = simd.add(row_sum, simd.add(first, second))
        if is_paired:
            simd.store(scores, i // 2, simd.paired(first, second))
        else:
            simd.store(scores, i, first)
            simd.store(scores, i + LANES, second)
    simd.store(scratch.row_max, row, new_max)
    simd.store(scratch.row_sum, row, row_sum)

    values = scratch.values
    if is_paired:
        multiply_strided(scratch.acc, row * head_dim, decay, head_dim, values, 1, head_dim, scores, 0, pairs, cache)
    else:
        multiply_strided(scratch.acc, row * head_dim, decay, head_dim, values, 1, head_dim, scores, 0, num_keys, values)


@helper
def attend_prefill(
    scratch: Scratch,
    output: np.ndarray,
    query: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    table: np.ndarray,
    kv_head: int,
    first_position: int,
    window: int,
) -> None:
    """Computes one tile's attention, in which each token sees at most `window` keys.

    `query` and `output` hold just the tile's tokens, the first of which is at `first_position`.
    """
    num_tokens, num_heads, head_dim = query.shape
    group = num_heads // key_cache.shape[1]
    num_rows = num_tokens * group
    is_paired = pairing.per_lane(key_cache) == 2 and head_dim % (2 * LANES) == 0

    # Transpose the queries into strips, by way of `keys`. The last strip is filled up with copies of the last row.
    for row in range(0, num_rows, LANES):
        for lane in range(LANES):
            token, head_in_group = divmod(min(row + lane, num_rows - 1), group)
            _copy_scaled(scratch.keys[lane * head_dim :], query[token, kv_head * group + head_in_group], np.float32(1))
            scratch.row_max[row + lane] = INITIAL_MAX
            scratch.row_sum[row + lane] = 0.0
            scratch.positions[row + lane] = token
        transpose(scratch.queries[row * head_dim :], scratch.keys, LANES, head_dim)
        scratch.acc[row * head_dim : (row + LANES) * head_dim] = 0.0
        if is_paired:
            _pair_up(scratch.queries, row * head_dim, head_dim)

    for first_key in range(max(0, first_position - window + 1), first_position + num_tokens, TILE_KEYS):
        num_gathered = min(TILE_KEYS, first_position + num_tokens - first_key)
        if is_paired:
            _gather_pairs(scratch, (key_cache, value_cache), table, kv_head, first_key, num_gathered)
        else:
            _gather(scratch.keys, key_cache, table, kv_head, first_key, num_gathered)
            _gather(scratch.values, value_cache, table, kv_head, first_key, num_gathered)
        for row in range(0, num_rows, LANES):
            # These three positions count from the tile's first token.
            key_start = first_key - first_position
            first_token = row // group
            last_token = min(row + LANES - 1, num_rows - 1) // group
            num_keys = min(num_gathered, last_token + 1 - key_start)
            if num_keys <= 0:
                continue
            _score(scratch, row, num_keys, key_cache, is_paired)
            # Mask only if some key lies after a token of the strip, or behind its window.
            if key_start + num_keys - 1 > first_token or key_start <= last_token - window:
                positions = simd.load(scratch.positions, row)
                for key in range(num_keys):
                    key_position = key_start + key
                    masked = simd.mask_outside(
                        positions, key_position, key_position + window, simd.load(scratch.scores, key * LANES)
                    )
                    simd.store(scratch.scores, key * LANES, masked)
            _accumulate(scratch, row, num_keys, value_cache, is_paired)

    # Transpose the sums back, again by way of `keys`, and divide each by its row's total weight.
    for row in range(0, num_rows, LANES):
        transpose(scratch.keys, scratch.acc[row * head_dim :], head_dim, LANES)
        for lane in range(min(LANES, num_rows - row)):
            token, head_in_group = divmod(row + lane, group)
            sums = scratch.keys[lane * head_dim : (lane + 1) * head_dim]
            target = output[token, kv_head * group + head_in_group]
            _copy_scaled(target, sums, np.float32(1) / scratch.row_sum[row + lane])
