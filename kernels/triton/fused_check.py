"""Compares each kernel of `FewTokenLayers` with the reference, on random weights of a model's own sizes."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from testbed.kernels import reference
from testbed.kernels.check import copy_to, is_close, scattered_batch
from testbed.kernels.interface import NO_SLOT, AttentionWeights, Layers, Matrix, Rotation
from testbed.kernels.quantization import to_cache
from testbed.kernels.triton.decode_attention import decode_attention
from testbed.kernels.triton.vector_products import (
    Norm,
    ProductSettings,
    add_product,
    gated_product,
    normed_product,
    rotated_product,
)

# Contexts with more splits than are merged at once, with two, with one, and padding.
_DECODES = ((1, 1200), (1, 129), (1, 17), (1, 0))


class CacheLayout(NamedTuple):
    """The sizes and type of a layer's cache."""

    num_kv_heads: int
    block_size: int
    head_dim: int
    dtype: torch.dtype


class FusedCheck:
    """Takes its sizes, type and device from a model's stacks of weights."""

    def __init__(self, layers: Layers, attention: AttentionWeights, cache: CacheLayout) -> None:
        self._layers = layers
        self._attention = attention
        self._cache = cache
        self._like = layers.mlp_norm
        self._generator = torch.Generator(self._like.device).manual_seed(0)

    def products_are_right(self, tokens: int, settings: ProductSettings) -> bool:
        x = 3 * self._random(tokens, self._like.shape[1])
        norm = Norm(self._random(x.shape[1]), self._layers.eps)
        normed = reference.add_rms_norm(x, torch.zeros_like(x), *norm)
        gate_up = self._matrix_like(self._layers.gate_up)
        activated = reference.silu_and_multiply(reference.linear(normed, gate_up))
        pairs = [(gated_product(x, norm, gate_up, settings), activated)]

        for stack in (self._attention.out, self._layers.down):
            matrix = self._matrix_like(stack)
            inputs = self._random(tokens, matrix.weight.shape[1])
            residual = self._random(*x.shape)
            pairs.append((residual, residual + reference.linear(inputs, matrix)))
            add_product(residual, inputs, matrix, settings)

        qkv = self._matrix_like(self._attention.qkv)
        projected = reference.linear(normed, qkv)
        if self._attention.head_norms:
            pairs.append((normed_product(x, norm, qkv, settings), projected))
        else:
            angles = self._random(tokens, self._cache.head_dim // 2).float()
            rotation = Rotation(angles.cos(), angles.sin())
            # The second token, if there is one, is padding.
            slots = 2 * torch.arange(tokens, 0, -1, dtype=torch.int32, device=x.device)
            slots[1:2] = NO_SLOT
            cache = self._random_cache(2 * tokens + 1)
            expected_cache = cache.clone()
            heads = projected.view(tokens, -1, self._cache.head_dim)
            query = reference.rotate_and_store(heads, rotation, None, expected_cache[0], expected_cache[1], slots)
            pairs += [(rotated_product(x, norm, qkv, rotation, cache, slots, settings), query), (cache, expected_cache)]
        return all(is_close(actual, expected, x.dtype) for actual, expected in pairs)

    def attention_is_right(self, overlaps: bool) -> bool:
        device = self._like.device
        batch = scattered_batch(_DECODES, self._cache.block_size, torch.Generator().manual_seed(0))
        # As in a captured step, the bound on the contexts is loose, so most splits are left with no keys.
        batch = replace(batch, max_seq_len=2 * batch.max_seq_len)
        cache = self._random_cache(batch.block_tables.numel())
        num_heads = self._attention.out.weight.shape[-1] // self._cache.head_dim
        query = self._random(len(_DECODES), num_heads, self._cache.head_dim)
        arrivals = torch.zeros(len(_DECODES), self._cache.num_kv_heads, dtype=torch.int32, device=device)
        for window in set(self._layers.windows):
            actual = decode_attention(query, cache, copy_to(batch, device), window, arrivals, overlaps)
            expected = reference.paged_attention(query.cpu(), cache[0].cpu(), cache[1].cpu(), batch, window)
            if not is_close(actual, expected, query.dtype):
                return False
        return not arrivals.any()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=self._like.dtype, device=self._like.device)

    def _random_cache(self, num_blocks: int) -> Tensor:
        *block_shape, dtype = self._cache
        return to_cache(self._random(2, num_blocks, *block_shape), dtype)

    def _matrix_like(self, stack: Matrix) -> Matrix:
        """Returns one layer's matrix, with outputs about as large as its inputs."""
        _, outputs, inputs = stack.weight.shape
        bias = None if stack.bias is None else self._random(outputs)
        return Matrix(self._random(outputs, inputs).mul_(inputs**-0.5), bias, outputs)
