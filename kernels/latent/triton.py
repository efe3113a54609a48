"""Latent attention in Triton. The heads of one token are the rows of its products, so every token runs as a decode."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from testbed.kernels.interface import AttentionBatch
from testbed.kernels.triton.launch import launch

# The fewest rows and columns that `tl.dot` takes.
_MIN_TILE = 16


@triton.jit(do_not_specialize_on_alignment=["slots"])
def latent_store_kernel(
    cache: tl.tensor, entries: tl.tensor, slots: tl.tensor, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr
) -> None:
    """Writes one token's entry, unless it is padding."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot >= 0:
        columns = tl.arange(0, PADDED_WIDTH)
        entry = tl.load(entries + token * WIDTH + columns, columns < WIDTH)
        tl.store(cache + slot * WIDTH + columns, entry.to(cache.dtype.element_ty), columns < WIDTH)


@triton.jit
def _load_columns(rows: tl.tensor, is_row: tl.tensor, COUNT: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """Loads the first `COUNT` values at each pointer in `rows`, padded with zeros."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + columns, is_row[:, None] & (columns < COUNT), other=0.0)


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["query_start", "seq_lens", "table_rows"]
)
def latent_attention_kernel(
    output: tl.tensor,
    query: tl.tensor,
    cache: tl.tensor,
    token_seqs: tl.tensor,
    query_start: tl.tensor,
    seq_lens: tl.tensor,
    block_tables: tl.tensor,
    table_rows: tl.tensor,
    table_stride: tl.tensor,
    scale_log2: tl.tensor,
    NUM_HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PADDED_ROPE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Attends with a tile of one token's heads, over its context, with a running softmax."""
    token = tl.program_id(0)
    seq = tl.load(token_seqs + token)
    later_tokens = tl.load(query_start + seq + 1) - 1 - token
    num_keys = tl.load(seq_lens + seq) - later_tokens
    blocks = block_tables + tl.load(table_rows + seq).to(tl.int64) * table_stride

    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    is_head = heads < NUM_HEADS
    rows = token.to(tl.int64) * NUM_HEADS + heads
    queries = query + rows * (RANK + ROPE_DIM)
    latent_query = _load_columns(queries, is_head, RANK, PADDED_RANK)
    rope_query = _load_columns(queries + RANK, is_head, ROPE_DIM, PADDED_ROPE_DIM)

    largest = tl.full([TILE_HEADS], float("-inf"), tl.float32)
    weight_sum = tl.zeros([TILE_HEADS], tl.float32)
    total = tl.zeros([TILE_HEADS, PADDED_RANK], tl.float32)
    for first_key in range(0, num_keys, TILE_KEYS):
        positions = first_key + tl.arange(0, TILE_KEYS)
        is_key = positions < num_keys
        block_ids = tl.load(blocks + positions // BLOCK_SIZE, is_key, other=0).to(tl.int64)
        entries = cache + (block_ids * BLOCK_SIZE + positions % BLOCK_SIZE) * (RANK + ROPE_DIM)
        latents = _load_columns(entries, is_key, RANK, PADDED_RANK)
        rope_keys = _load_columns(entries + RANK, is_key, ROPE_DIM, PADDED_ROPE_DIM)
        scores = tl.dot(latent_query, tl.trans(latents), input_precision="ieee")
        scores += tl.dot(rope_query, tl.trans(rope_keys), input_precision="ieee")
        scores = tl.where(is_key[None, :], scores * scale_log2, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1))
        decay = tl.exp2(largest - new_largest)
        weights = tl.exp2(scores - new_largest[:, None])
        weight_sum = weight_sum * decay + tl.sum(weights, axis=1)
        total = total * decay[:, None] + tl.dot(weights.to(latents.dtype), latents, input_precision="ieee")
        largest = new_largest

    # The largest weight is 1, so only padding has a smaller sum.
    total /= tl.maximum(weight_sum, 1.0)[:, None]
    columns = tl.arange(0, PADDED_RANK)[None, :]
    is_value = is_head[:, None] & (columns < RANK)
    tl.store(output + rows[:, None] * RANK + columns, total.to(output.dtype.element_ty), is_value)


def store(entries: Tensor, cache: Tensor, slots: Tensor) -> None:
    tokens, width = entries.shape
    launch(latent_store_kernel, (tokens,), cache, entries, slots, WIDTH=width, PADDED_WIDTH=_padded(width))


def attend(query: Tensor, cache: Tensor, batch: AttentionBatch, rank: int, scale: float) -> Tensor:
    num_tokens, num_heads, width = query.shape
    output = query.new_empty(num_tokens, num_heads, rank)
    tokens = torch.arange(num_tokens, dtype=torch.int32, device=query.device)
    launch(
        latent_attention_kernel,
        (num_tokens, triton.cdiv(num_heads, _MIN_TILE)),
        output,
        query,
        cache,
        torch.searchsorted(batch.query_start[1:-1], tokens, right=True, out_int32=True),
        batch.query_start,
        batch.seq_lens,
        batch.block_tables,
        batch.table_rows,
        batch.block_tables.stride(0),
        scale * math.log2(math.e),
        NUM_HEADS=num_heads,
        RANK=rank,
        PADDED_RANK=_padded(rank),
        ROPE_DIM=width - rank,
        PADDED_ROPE_DIM=_padded(width - rank),
        BLOCK_SIZE=cache.shape[2],
        TILE_HEADS=_MIN_TILE,
        # An entry is over a kilobyte, so larger tiles or more stages would not fit in every GPU's shared memory.
        TILE_KEYS=_MIN_TILE * 4 // cache.element_size(),
        num_stages=2,
    )
    return output


def _padded(size: int) -> int:
    return max(_MIN_TILE, triton.next_power_of_2(size))
