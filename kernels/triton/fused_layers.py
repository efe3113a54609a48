"""The layers of a step with one token or a few, in five launches each where the plain path has ten."""

import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch, AttentionWeights, Layers, Rotation, weights_of_layer
from testbed.kernels.triton.decode_attention import decode_attention
from testbed.kernels.triton.rotation import rotate_and_store
from testbed.kernels.triton.vector_products import (
    Norm,
    ProductSettings,
    add_product,
    gated_product,
    normed_product,
    rotated_product,
)


class FewTokenLayers:
    """`FusedLayers` for dense weights that are not quantised. Heads with norms of their own take a sixth launch."""

    def __init__(self, layers: Layers, attention: AttentionWeights, settings: dict[int, ProductSettings]) -> None:
        """Takes steps with as many tokens as a key of `settings`, each of which is a power of two."""
        self._settings = settings
        self._weights: list[tuple[Layers, AttentionWeights]] = [
            (layers.of_layer(index), weights_of_layer(attention, index)) for index in range(len(layers.windows))
        ]

    def takes(self, tokens: int) -> bool:
        return tokens in self._settings

    def run(
        self, x: Tensor, residual: Tensor, rotation: Rotation, kv: Tensor, batch: AttentionBatch, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        settings = self._settings[len(x)]
        num_kv_heads = kv.shape[3]
        arrivals = x.new_zeros(len(x), num_kv_heads, dtype=torch.int32)
        residual += x
        for (layer, attention), kv_cache in zip(self._weights, kv, strict=True):
            norm = Norm(layer.attention_norm, layer.eps)
            if attention.head_norms:
                qkv = normed_product(residual, norm, attention.qkv, settings).view(len(x), -1, kv.shape[-1])
                query = rotate_and_store(qkv, rotation, attention.head_norms, kv_cache[0], kv_cache[1], batch.slots)
            else:
                query = rotated_product(residual, norm, attention.qkv, rotation, kv_cache, batch.slots, settings)
            attended = decode_attention(query, kv_cache, batch, layer.windows[0], arrivals, settings.overlaps)
            add_product(residual, attended.flatten(1), attention.out, settings)
            activated = gated_product(residual, Norm(layer.mlp_norm, layer.eps), layer.gate_up, settings)
            add_product(residual, activated, layer.down, settings)
        if wanted is not None:
            residual = residual.index_select(0, wanted)
        return torch.zeros_like(residual), residual
