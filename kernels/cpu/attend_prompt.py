"""Attention for a tile of many rows. A *row* is one query head of one token, and the rows lie along the lanes.

So the softmax needs no sum across lanes, and keys and values are read as they are stored. They are gathered
a tile at a time, which leaves two small dense products, whatever the block size. Those are in float32, unless
the cache is bfloat16 and the processor multiplies pairs of that.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from testbed.kernels.cpu import pairing, simd
from testbed.kernels.cpu.compiling import helper
from testbed.kernels.cpu.emit import LANES
from testbed.kernels.cpu.tiles import multiply_strided
from testbed.kernels.cpu.transposing import transpose

TILE_ROWS = 192
TILE_KEYS = 64
_PIECE = 16
# A peak before any score. It is finite, so that a row that sees none of a tile's keys gives zeros, and not NaN.
NO_PEAK = -1e30


class Scratch(NamedTuple):
    """One thread's. A *strip* is LANES rows."""

    queries: np.ndarray  # [strips, head_dim, LANES]
    mixed: np.ndarray  # [strips, head_dim, LANES]: the weighted sum of values so far
    peak: np.ndarray  # [rows]: the largest score so far
    total: np.ndarray  # [rows]: the sum of weights so far
    positions: np.ndarray  # [rows]: of each row's token, counted from the tile's first
    scores: np.ndarray  # [keys, LANES]: first the scores, then the weights
    keys: np.ndarray  # [keys, head_dim]
    values: np.ndarray  # [keys, head_dim]


@njit(no_cpython_wrapper=True)
def new_scratch(head_dim: int) -> Scratch:
    rows, keys, scores = TILE_ROWS * head_dim, TILE_KEYS * head_dim, TILE_KEYS * LANES
    memory = np.empty(2 * (rows + keys) + 3 * TILE_ROWS + scores + 16, np.float32)
    memory = memory[-np.intp(memory.ctypes.data) % 64 // 4 :]  # No vector may straddle two cache lines.
    small, large = memory[2 * rows :], memory[2 * rows + 3 * TILE_ROWS + scores :]
    each = small[:TILE_ROWS], small[TILE_ROWS : 2 * TILE_ROWS], small[2 * TILE_ROWS : 3 * TILE_ROWS]
    return Scratch(
        memory[:rows],
        memory[rows : 2 * rows],
        each[0],
        each[1],
        each[2],
        small[3 * TILE_ROWS :],
        large[:keys],
        large[keys:],
    )


@helper
def _copy(target: np.ndarray, source: np.ndarray, factor: float) -> None:
    in_vectors = len(source) - len(source) % LANES
    for at in range(0, in_vectors, LANES):
        simd.store(target, at, simd.multiply(simd.load(source, at), simd.splat(factor)))
    for at in range(in_vectors, len(source)):
        target[at] = source[at] * factor


@helper
def _gather(
    target: np.ndarray, cache: np.ndarray, table: np.ndarray, kv_head: int, first_key: int, num_keys: int
) -> None:
    _, num_kv_heads, block_size, head_dim = cache.shape
    block, offset = divmod(first_key, block_size)
    done = 0
    while done < num_keys * head_dim:
        source = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        count = min((block_size - offset) * head_dim, num_keys * head_dim - done)
        for at in range(0, count - count % _PIECE, _PIECE):
            simd.widen(target, done + at, cache, source + at, _PIECE)
        for at in range(count - count % _PIECE, count):
            simd.widen(target, done + at, cache, source + at, 1)
        block, offset, done = block + 1, 0, done + count


@helper
def _gather_pairs(
    s: Scratch, caches: tuple[np.ndarray, np.ndarray], table: np.ndarray, kv_head: int, first_key: int, num_keys: int
) -> None:
    """A key's pairs are neighbouring dimensions, as they are stored. A value is paired with the next one."""
    (key_cache, value_cache), (_, num_kv_heads, block_size, head_dim) = caches, caches[0].shape
    block, offset = divmod(first_key, block_size)
    before = 0
    for key in range(num_keys):
        source = ((table[block] * num_kv_heads + kv_head) * block_size + offset) * head_dim
        for dim in range(0, head_dim, 2 * LANES):
            simd.store(s.keys, (key * head_dim + dim) // 2, pairing.along(key_cache, source + dim))
        # One without a partner is paired with itself.
        for dim in range(0, head_dim if key % 2 or key == num_keys - 1 else 0, LANES):
            both = pairing.across(value_cache, (before if key % 2 else source) + dim, source + dim)
            simd.store(s.values, key // 2 * head_dim + dim, both)
        before, offset = source, offset + 1
        if offset == block_size:
            block, offset = block + 1, 0


@helper
def _pair_up(vectors: np.ndarray, first: int, count: int) -> None:
    """Makes half as many of an even number of vectors, in place."""
    for pair in range(count // 2):
        at = first + 2 * pair * LANES
        simd.store(vectors, first + pair * LANES, simd.paired(simd.load(vectors, at), simd.load(vectors, at + LANES)))


@helper
def _score(s: Scratch, row: int, num_keys: int, cache: np.ndarray, is_paired: bool) -> None:
    head_dim = cache.shape[3]
    if is_paired:
        pairs = head_dim // 2
        multiply_strided(s.scores, 0, None, num_keys, s.keys, pairs, 1, s.queries, row * head_dim, pairs, cache)
    else:
        multiply_strided(s.scores, 0, None, num_keys, s.keys, head_dim, 1, s.queries, row * head_dim, head_dim, s.keys)


@helper
def _weigh_and_mix(s: Scratch, row: int, num_keys: int, cache: np.ndarray, is_paired: bool) -> None:
    """Turns a strip's scores into weights, and adds their values to what it has summed, scaled to the new peaks."""
    head_dim, pairs = cache.shape[3], (num_keys + 1) // 2
    scale, before = math.log2(math.e) / math.sqrt(head_dim), simd.load(s.peak, row)
    most = other = simd.splat(-math.inf)
    if num_keys % 2:
        simd.store(s.scores, num_keys * LANES, most)
    for at in range(0, 2 * pairs * LANES, 2 * LANES):
        most, other = simd.maximum(most, simd.load(s.scores, at)), simd.maximum(other, simd.load(s.scores, at + LANES))
    peak = simd.maximum(before, simd.multiply(simd.maximum(most, other), simd.splat(scale)))
    decay, shift = simd.exp2(simd.subtract(before, peak)), simd.subtract(simd.splat(0.0), peak)
    total = simd.multiply(simd.load(s.total, row), decay)
    for at in range(0, 2 * pairs * LANES, 2 * LANES):
        first = pairing.exp2(simd.multiply_add(simd.load(s.scores, at), simd.splat(scale), shift), cache)
        second = pairing.exp2(simd.multiply_add(simd.load(s.scores, at + LANES), simd.splat(scale), shift), cache)
        total = simd.add(total, simd.add(first, second))
        if is_paired:
            simd.store(s.scores, at // 2, simd.paired(first, second))
        else:
            simd.store(s.scores, at, first)
            simd.store(s.scores, at + LANES, second)
    simd.store(s.peak, row, peak)
    simd.store(s.total, row, total)
    if is_paired:
        multiply_strided(s.mixed, row * head_dim, decay, head_dim, s.values, 1, head_dim, s.scores, 0, pairs, cache)
    else:
        at = row * head_dim
        multiply_strided(s.mixed, at, decay, head_dim, s.values, 1, head_dim, s.scores, 0, num_keys, s.values)


@helper
def attend_prompt(
    s: Scratch,
    output: np.ndarray,
    query: np.ndarray,
    key_cache: np.ndarray,
    value_cache: np.ndarray,
    table: np.ndarray,
    kv_head: int,
    first_position: int,
    reach: int,
) -> None:
    """`query` and `output` hold just the tile's tokens, the first at `first_position`. Each sees `reach` keys."""
    num_tokens, num_heads, head_dim = query.shape
    group = num_heads // key_cache.shape[1]
    num_rows = num_tokens * group
    is_paired = pairing.per_lane(key_cache) == 2 and head_dim % (2 * LANES) == 0
    # Rows pass through `keys` on their way in and out. The last strip is filled up with copies of the last row.
    for row in range(0, num_rows, LANES):
        for lane in range(LANES):
            token, member = divmod(min(row + lane, num_rows - 1), group)
            _copy(s.keys[lane * head_dim :], query[token, kv_head * group + member], np.float32(1))
            s.peak[row + lane], s.total[row + lane], s.positions[row + lane] = NO_PEAK, 0.0, token
        transpose(s.queries[row * head_dim :], s.keys, LANES, head_dim)
        s.mixed[row * head_dim : (row + LANES) * head_dim] = 0.0
        if is_paired:
            _pair_up(s.queries, row * head_dim, head_dim)

    for first_key in range(max(0, first_position - reach + 1), first_position + num_tokens, TILE_KEYS):
        gathered = min(TILE_KEYS, first_position + num_tokens - first_key)
        if is_paired:
            _gather_pairs(s, (key_cache, value_cache), table, kv_head, first_key, gathered)
        else:
            _gather(s.keys, key_cache, table, kv_head, first_key, gathered)
            _gather(s.values, value_cache, table, kv_head, first_key, gathered)
        for row in range(0, num_rows, LANES):
            # From here on a position counts from the tile's first token.
            start, earliest, latest = (
                first_key - first_position,
                row // group,
                min(row + LANES - 1, num_rows - 1) // group,
            )
            num_keys = min(gathered, latest + 1 - start)
            if num_keys <= 0:
                continue
            _score(s, row, num_keys, key_cache, is_paired)
            if start + num_keys - 1 > earliest or start <= latest - reach:
                positions = simd.load(s.positions, row)
                for key in range(num_keys):
                    seen = simd.within(positions, start + key, start + key + reach, simd.load(s.scores, key * LANES))
                    simd.store(s.scores, key * LANES, seen)
            _weigh_and_mix(s, row, num_keys, value_cache, is_paired)

    for row in range(0, num_rows, LANES):
        transpose(s.keys, s.mixed[row * head_dim :], head_dim, LANES)
        for lane in range(min(LANES, num_rows - row)):
            token, member = divmod(row + lane, group)
            sums = s.keys[lane * head_dim : (lane + 1) * head_dim]
            _copy(output[token, kv_head * group + member], sums, np.float32(1) / s.total[row + lane])
