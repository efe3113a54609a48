"""Paged attention, one sequence at a time and in float32."""

from itertools import pairwise

import torch
from torch import Tensor

from testbed.kernels.interface import NO_SLOT, AttentionBatch, HeadNorms, Rotation
from testbed.kernels.quantization import from_cache, to_cache
from testbed.kernels.reference.dense import rms_norm


def rotate_and_store(
    qkv: Tensor, rotation: Rotation, norms: HeadNorms | None, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> Tensor:
    _, num_kv_heads, block_size, _ = key_cache.shape
    query, key, value = qkv.split([qkv.shape[1] - 2 * num_kv_heads, num_kv_heads, num_kv_heads], dim=1)
    if norms:
        query = rms_norm(query, norms.query, norms.eps)
        key = rms_norm(key, norms.key, norms.eps)
    has_slot = slots != NO_SLOT
    blocks = slots[has_slot] // block_size
    offsets = slots[has_slot] % block_size
    key_cache[blocks, :, offsets] = to_cache(_rotate(key, rotation)[has_slot], key_cache.dtype)
    value_cache[blocks, :, offsets] = to_cache(value[has_slot], value_cache.dtype)
    return _rotate(query, rotation).to(qkv.dtype)


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    cos = rotation.cos[:, None]
    sin = rotation.sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    window: int = 0,
    alibi_slopes: Tensor | None = None,
) -> Tensor:
    _, num_kv_heads, block_size, head_dim = key_cache.shape
    output = torch.zeros_like(query)
    spans = pairwise(batch.query_start.tolist())
    for (start, end), seq_len, row in zip(spans, batch.seq_lens.tolist(), batch.table_rows.tolist(), strict=True):
        if not seq_len:
            continue
        max_keys = window or seq_len
        query_len = end - start
        first_key = max(0, seq_len - query_len - max_keys + 1)
        positions = torch.arange(first_key, seq_len, device=query.device)
        blocks = batch.block_tables[row, positions // block_size]
        offsets = positions % block_size
        keys = from_cache(key_cache[blocks, :, offsets])
        values = from_cache(value_cache[blocks, :, offsets])
        queries = query[start:end].float().unflatten(1, (num_kv_heads, -1))

        scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * head_dim**-0.5
        distances = positions[-query_len:, None] - positions
        if alibi_slopes is not None:
            scores.addcmul_(alibi_slopes.view(num_kv_heads, -1, 1, 1), distances, value=-1)
        is_masked = (distances < 0) | (distances >= max_keys)
        weights = scores.masked_fill_(is_masked, -torch.inf).softmax(dim=-1)
        output[start:end] = torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
    return output
