"""Attention for chunks of prompts, over a contiguous copy of their contexts.

A tile of keys in the cache spans several blocks, so each thread must look up where its part lies. From a copy, the
tensor memory accelerator (TMA) of Hopper and later fetches whole tiles ahead, and the threads only compute. Making the
copy reads each key once, where attention reads it once for each tile of rows. Rows are as in `attention.py`.
"""

from torch import Tensor

import triton
import triton.language as tl
from testbed.kernels.attention.tma_settings import PrefillSettings
from testbed.kernels.interface import AttentionBatch
from testbed.kernels.triton.attention import INITIAL_MAX, first_tile_of, log2_scale, padded_head_dim, sequence_of
from testbed.kernels.triton.fp8 import widen
from testbed.kernels.triton.launch import launch
from triton.tools.tensor_descriptor import TensorDescriptor

_COPIED_KEYS = 32


@triton.jit
def _visible_keys(seq_len: tl.tensor, query_len: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Returns how many of a context's last keys some new token sees."""
    if WINDOW:
        seq_len = tl.minimum(seq_len, query_len + WINDOW - 1)
    return seq_len


@triton.jit(
    do_not_specialize=["num_seqs", "table_stride"],
    do_not_specialize_on_alignment=["query_start", "key_start", "seq_lens", "table_rows"],
)
def copy_contexts_kernel(
    copies: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    query_start: tl.tensor,
    key_start: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    table_rows: tl.tensor,
    num_seqs: tl.tensor,
    table_stride: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Copies a tile of one KV head's keys and values to `copies`, `[KV heads, 2, keys, PADDED_DIM]`."""
    first_copy = tl.program_id(0) * TILE_KEYS
    kv_head = tl.program_id(1)
    seq = tl.zeros_like(first_copy)
    candidates = num_seqs
    while candidates > 1:
        half = candidates // 2
        seq = tl.where(tl.load(key_start + seq + half) <= first_copy, seq + half, seq)
        candidates -= half

    seq_len = tl.load(seq_lens + seq)
    query_len = tl.load(query_start + seq + 1) - tl.load(query_start + seq)
    places = first_copy + tl.arange(0, TILE_KEYS)
    positions = seq_len - _visible_keys(seq_len, query_len, WINDOW) + places - tl.load(key_start + seq)
    table = block_tables + tl.load(table_rows + seq).to(tl.int64) * table_stride
    blocks = tl.load(table + positions // BLOCK_SIZE, positions < seq_len, other=0).to(tl.int64)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    offsets = ((blocks * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + positions % BLOCK_SIZE)[:, None] * HEAD_DIM + dims
    is_written = (positions < seq_len)[:, None] & (dims < HEAD_DIM)
    keys = tl.load(key_cache + offsets, is_written, other=0)
    values = tl.load(value_cache + offsets, is_written, other=0)

    total_keys = tl.num_programs(0).to(tl.int64) * TILE_KEYS
    target = copies + (2 * kv_head * total_keys + places)[:, None] * PADDED_DIM + dims
    tl.store(target, widen(keys, copies.dtype.element_ty))
    tl.store(target + total_keys * PADDED_DIM, widen(values, copies.dtype.element_ty))


@triton.jit
def _softmax_step(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    first_key: tl.tensor,
    softmax: tl.tuple,
    WINDOW: tl.constexpr,
    MAY_MASK: tl.constexpr,
) -> tl.tuple:
    """Returns a tile's weights, the factor by which earlier ones shrink, and each row's new largest score and sum."""
    row_positions, start_unmasked, end_unmasked, scale_log2 = softmax
    if MAY_MASK:  # noqa: SIM102 (the outer test is made when compiling)
        if (first_key < start_unmasked) | (first_key >= end_unmasked):
            distances = (row_positions - first_key)[:, None] - tl.arange(0, scores.shape[1])[None, :]
            is_visible = distances >= 0
            if WINDOW:
                is_visible &= distances < WINDOW
            scores = tl.where(is_visible, scores, float("-inf"))
    # Scaling the scores only here makes it one fused instruction with the subtraction.
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale_log2)
    weights = tl.exp2(scores * scale_log2 - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    return weights, decay, new_max, row_sum * decay + tl.sum(weights, axis=1)


@triton.jit
def _add_values(acc: tl.tensor, weights: tl.tensor, decay: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")


@triton.jit
def _attend(
    state: tl.tuple,
    operands: tl.tuple,
    softmax: tl.tuple,
    start_key: tl.tensor,
    end_key: tl.tensor,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MAY_MASK: tl.constexpr,
) -> tl.tuple:
    """Takes the online softmax through the keys from `start_key` up to `end_key`, and returns its new state."""
    acc, row_max, row_sum = state
    queries, copies, keys_at, values_at = operands
    for first_key in range(start_key, end_key, TILE_KEYS):
        scores = tl.dot(queries, copies.load([keys_at + first_key, 0]).T, input_precision="ieee")
        weights, decay, row_max, row_sum = _softmax_step(scores, row_max, row_sum, first_key, softmax, WINDOW, MAY_MASK)
        acc = _add_values(acc, weights, decay, copies.load([values_at + first_key, 0]))
    return acc, row_max, row_sum


@triton.jit
def _attend_staggered(
    state: tl.tuple,
    operands: tl.tuple,
    softmax: tl.tuple,
    start_key: tl.tensor,
    end_key: tl.tensor,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tl.tuple:
    """Does as `_attend`, but the tensor cores add one tile's values while the threads take the next one's softmax."""
    acc, row_max, row_sum = state
    queries, copies, keys_at, values_at = operands
    weights = tl.zeros([queries.shape[0], TILE_KEYS], tl.float32)
    decay = tl.full([queries.shape[0]], 1.0, tl.float32)
    for first_key in range(start_key, end_key, TILE_KEYS):
        scores = tl.dot(queries, copies.load([keys_at + first_key, 0]).T, input_precision="ieee")
        previous_key = tl.maximum(start_key, first_key - TILE_KEYS)
        acc = _add_values(acc, weights, decay, copies.load([values_at + previous_key, 0]))
        weights, decay, row_max, row_sum = _softmax_step(scores, row_max, row_sum, first_key, softmax, WINDOW, True)
    last_key = (end_key - 1) // TILE_KEYS * TILE_KEYS
    return _add_values(acc, weights, decay, copies.load([values_at + last_key, 0])), row_max, row_sum


@triton.jit(
    do_not_specialize=["num_seqs", "total_keys"],
    do_not_specialize_on_alignment=["query_start", "key_start", "seq_lens"],
)
def prefill_attention_kernel(
    output: tl.tensor,
    query: tl.tensor,
    copies: tl.tensor_descriptor,
    query_start: tl.tensor,
    key_start: tl.tensor,
    seq_lens: tl.tensor,
    num_seqs: tl.tensor,
    total_keys: tl.tensor,
    scale_log2: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    LOOP: tl.constexpr,
) -> None:
    """Takes one tile of rows, for one KV head, through the keys that they may see. Positions count within the copy."""
    # The tiles that see the most keys start first, for all heads, so that none is left running alone at the end.
    tile_index = (tl.num_programs(0) - 1 - tl.program_id(0)) // NUM_KV_HEADS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    seq = sequence_of(tile_index, query_start, num_seqs, GROUP, TILE_ROWS)
    first_token = tl.load(query_start + seq)
    query_len = tl.load(query_start + seq + 1) - first_token
    num_keys = _visible_keys(tl.load(seq_lens + seq), query_len, WINDOW)
    keys_at = 2 * kv_head * total_keys + tl.load(key_start + seq)
    first_row = (tile_index - first_tile_of(query_start, seq, GROUP, TILE_ROWS)) * TILE_ROWS
    if first_row >= query_len * GROUP:
        return

    rows = first_row + tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    heads = (first_token + rows // GROUP).to(tl.int64) * (NUM_KV_HEADS * GROUP) + kv_head * GROUP + rows % GROUP
    is_query = (rows < query_len * GROUP)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(query + heads[:, None] * HEAD_DIM + dims, is_query, other=0.0)

    num_cached = num_keys - query_len
    first_position = num_cached + first_row // GROUP
    end_key = tl.minimum(num_keys, num_cached + (first_row + TILE_ROWS - 1) // GROUP + 1)
    # Every row sees all keys from `start_unmasked` up to `end_unmasked`.
    end_unmasked = (first_position + 1) // TILE_KEYS * TILE_KEYS
    start_key = tl.zeros_like(end_key)
    start_unmasked = start_key
    if WINDOW:
        start_key = tl.maximum(0, first_position - WINDOW + 1) // TILE_KEYS * TILE_KEYS
        start_unmasked = tl.minimum(end_unmasked, tl.cdiv(tl.maximum(0, end_key - WINDOW), TILE_KEYS) * TILE_KEYS)

    operands = (queries, copies, keys_at, keys_at + total_keys)
    softmax = (num_cached + rows // GROUP, start_unmasked, end_unmasked, scale_log2)
    state = (
        tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32),
        tl.full([TILE_ROWS], INITIAL_MAX, tl.float32),
        tl.zeros([TILE_ROWS], tl.float32),
    )
    if LOOP == "staggered":
        state = _attend_staggered(state, operands, softmax, start_key, end_key, WINDOW, TILE_KEYS)
    elif LOOP == "single":
        state = _attend(state, operands, softmax, start_key, end_key, WINDOW, TILE_KEYS, MAY_MASK=True)
    else:
        if WINDOW:
            state = _attend(state, operands, softmax, start_key, start_unmasked, WINDOW, TILE_KEYS, MAY_MASK=True)
        state = _attend(state, operands, softmax, start_unmasked, end_unmasked, WINDOW, TILE_KEYS, MAY_MASK=False)
        state = _attend(state, operands, softmax, end_unmasked, end_key, WINDOW, TILE_KEYS, MAY_MASK=True)
    acc, _, row_sum = state

    # A row past the chunk's end may have no key in its window.
    result = acc * (1.0 / tl.maximum(row_sum, 1e-6))[:, None]
    tl.store(output + heads[:, None] * HEAD_DIM + dims, result.to(output.dtype.element_ty), is_query)


def prefill_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    window: int,
    key_start: Tensor,
    total_keys: int,
    settings: PrefillSettings,
) -> Tensor:
    """Returns `paged_attention`, for a batch without padding.

    The keys that a sequence sees are copied to its `key_start`. That and `total_keys` are multiples of `KEY_ALIGNMENT`.
    """
    num_tokens, num_heads, head_dim = query.shape
    _, num_kv_heads, block_size, _ = key_cache.shape
    num_seqs = len(batch.seq_lens)
    group = num_heads // num_kv_heads
    padded_dim = padded_head_dim(head_dim)
    sizes = {"NUM_KV_HEADS": num_kv_heads, "HEAD_DIM": head_dim, "PADDED_DIM": padded_dim, "WINDOW": window}
    copies = query.new_empty(num_kv_heads * 2 * total_keys, padded_dim)
    launch(
        copy_contexts_kernel,
        (total_keys // _COPIED_KEYS, num_kv_heads),
        copies,
        key_cache,
        value_cache,
        batch.query_start,
        key_start,
        batch.seq_lens,
        batch.block_tables,
        batch.table_rows,
        num_seqs,
        batch.block_tables.stride(0),
        BLOCK_SIZE=block_size,
        TILE_KEYS=_COPIED_KEYS,
        **sizes,
    )
    output = query.new_empty(query.shape)
    tiles = num_tokens * group // settings.rows + num_seqs
    launch(
        prefill_attention_kernel,
        (tiles * num_kv_heads,),
        output,
        query,
        TensorDescriptor.from_tensor(copies, [settings.keys, padded_dim]),
        batch.query_start,
        key_start,
        batch.seq_lens,
        num_seqs,
        total_keys,
        log2_scale(head_dim),
        GROUP=group,
        TILE_ROWS=settings.rows,
        TILE_KEYS=settings.keys,
        LOOP=settings.loop,
        num_warps=settings.num_warps,
        num_stages=settings.num_stages,
        **sizes,
    )
    return output
