"""Latent attention in plain torch, one sequence at a time and in float32."""

from itertools import pairwise

import torch
from torch import Tensor

from testbed.kernels.interface import NO_SLOT, AttentionBatch

# A long prompt's queries go in tiles of about so many scores, which bounds the memory.
_TILE_SCORES = 2**22


def store(entries: Tensor, cache: Tensor, slots: Tensor) -> None:
    has_slot = slots != NO_SLOT
    cache.flatten(0, 2)[slots[has_slot]] = entries[has_slot].to(cache.dtype)


def attend(query: Tensor, cache: Tensor, batch: AttentionBatch, rank: int, scale: float) -> Tensor:
    num_tokens, num_heads, _ = query.shape
    block_size = cache.shape[2]
    output = query.new_zeros(num_tokens, num_heads, rank)
    spans = pairwise(batch.query_start.tolist())
    for (start, end), seq_len, row in zip(spans, batch.seq_lens.tolist(), batch.table_rows.tolist(), strict=True):
        if not seq_len:
            continue
        blocks = batch.block_tables[row, : -(-seq_len // block_size)]
        entries = cache[0].index_select(0, blocks).flatten(0, 1)[:seq_len].float()
        tile_tokens = max(1, _TILE_SCORES // (num_heads * seq_len))
        for first in range(start, end, tile_tokens):
            stop = min(end, first + tile_tokens)
            visible = entries[: seq_len - (end - stop)]
            output[first:stop] = _attend_last_tokens(query[first:stop].float() * scale, visible, rank)
    return output


def _attend_last_tokens(query: Tensor, entries: Tensor, rank: int) -> Tensor:
    """Attends with the queries of the last tokens of a context."""
    tokens = len(query)
    scores = query @ entries.T
    is_later = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).triu(1)
    scores[:, :, -tokens:].masked_fill_(is_later[:, None], -torch.inf)
    return scores.softmax(dim=-1) @ entries[:, :rank]
