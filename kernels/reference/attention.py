"""Paged attention, one sequence at a time and in float32."""

from itertools import pairwise

import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch


def write_kv(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    block_size = key_cache.shape[2]
    blocks, offsets = slots // block_size, slots % block_size
    key_cache[blocks, :, offsets] = key
    value_cache[blocks, :, offsets] = value


def paged_attention(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, batch: AttentionBatch, scale: float
) -> Tensor:
    _, num_kv_heads, block_size, _ = key_cache.shape
    output = query.new_empty(query.shape)
    spans = pairwise(batch.query_start.tolist())
    for (start, end), seq_len, table in zip(spans, batch.seq_lens.tolist(), batch.block_tables, strict=True):
        positions = torch.arange(seq_len, device=query.device)
        blocks, offsets = table[positions // block_size], positions % block_size
        keys = key_cache[blocks, :, offsets].float()
        values = value_cache[blocks, :, offsets].float()
        queries = query[start:end].float().unflatten(1, (num_kv_heads, -1))

        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
        in_future = positions > positions[seq_len - (end - start) :, None]
        weights = scores.masked_fill_(in_future, -torch.inf).softmax(dim=-1)
        output[start:end] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
    return output
