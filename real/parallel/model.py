"""A shard of a model, which computes the whole together with the other shards."""

from dataclasses import replace

import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch, KernelBackend
from testbed.real.models.decoder import Model
from testbed.real.models.weights import Weights
from testbed.real.parallel.mesh import Mesh


class ShardedModel(Model):
    """Its `config` has the sizes of what it holds, but the whole vocabulary's."""

    def __init__(self, mesh: Mesh, weights: Weights, ops: KernelBackend, eager: bool, kv_cache_dtype: str) -> None:
        shard = mesh.shard
        config = replace(shard.config, vocab_size=shard.whole.vocab_size)
        super().__init__(config, weights, ops, eager or shard.tp_size > 1, kv_cache_dtype)
        self.whole, self._mesh, self._all_reduce = shard.whole, mesh, mesh.sum

    def forward(
        self, token_ids: Tensor, positions: Tensor, kv: Tensor, batch: AttentionBatch, wanted: Tensor | None = None
    ) -> Tensor:
        """Only the last stage gives final states."""
        mesh, norm = self._mesh, self.weights.norm
        if self.config.has_embedding:
            # In a pipeline the host gives every id. Otherwise the last samples are on rank 0's device alone.
            x = self._embed(mesh.share(token_ids) if self.config.has_head else token_ids)
        else:
            x = mesh.take_over(norm.new_empty(len(token_ids), self.config.hidden_size))
        if self.config.has_head:
            return self._final_states(x, positions, kv, batch, wanted)
        x, residual = self._run_layers(x, positions, kv, batch)
        mesh.hand_on(residual.add_(x))
        return residual

    def logits(self, hidden_rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Only rank 0's are filled."""
        out = self.allocate_logits(len(hidden_rows)) if out is None else out
        if self._mesh.shard.tp_size == 1:
            return super().logits(hidden_rows, out)
        own = super().logits(hidden_rows, out.new_empty(len(out), share := self.weights.head.outputs))
        for columns, part in zip(out.split(share, dim=1), self._mesh.gather(own), strict=False):
            columns.copy_(part[:, : columns.shape[1]])
        return out

    def _embed(self, token_ids: Tensor) -> Tensor:
        table = self.weights.embedding
        places = token_ids - self._mesh.shard.tp_rank * table.outputs
        held = torch.clamp(places, 0, table.outputs - 1)
        return self._mesh.sum(self.ops.embed(held, table).masked_fill_((held != places)[:, None], 0))
