"""A shard of a model, which computes the whole together with the other shards."""

from dataclasses import replace

import torch
from torch import Tensor

from testbed.kernels.interface import AttentionBatch, KernelBackend
from testbed.real.models.decoder import KVCache, Model
from testbed.real.models.weights import Weights
from testbed.real.parallel.mesh import Mesh


class ShardedModel(Model):
    """One rank's layers and heads. Its `config` has the sizes of what it holds, but the whole vocabulary's."""

    def __init__(self, mesh: Mesh, weights: Weights, ops: KernelBackend, eager: bool, kv_cache_dtype: str) -> None:
        shard = mesh.shard
        config = replace(shard.config, vocab_size=shard.whole.vocab_size)
        super().__init__(config, weights, ops, eager or shard.tp_size > 1, kv_cache_dtype)
        self.whole = shard.whole
        self._mesh = mesh
        self.all_reduce = mesh.all_reduce

    def forward(
        self, token_ids: Tensor, positions: Tensor, kv: KVCache, batch: AttentionBatch, wanted: Tensor | None = None
    ) -> Tensor:
        """Runs this stage's layers. Only the last stage returns final states."""
        mesh = self._mesh
        if self.config.has_embedding:
            # In a pipeline the host gives every id. Otherwise the last samples are on rank 0's device alone.
            if self.config.has_head:
                token_ids = mesh.broadcast(token_ids)
            x = self._first_input(self._embed(token_ids), positions)
        else:
            x = mesh.recv_from_previous_stage(self.weights.norm.new_empty(len(token_ids), self.config.hidden_size))
        if self.config.has_head:
            return self._final_states(x, positions, kv, batch, wanted)
        x, residual = self.run_layers(x, positions, kv, batch)
        mesh.send_to_next_stage(residual.add_(x))
        return residual

    def logits(self, hidden_rows: Tensor, out: Tensor | None = None) -> Tensor:
        """Computes this rank's share of the vocabulary, and gathers them. Only rank 0's result is filled."""
        if out is None:
            out = self.allocate_logits(len(hidden_rows))
        if self._mesh.shard.tp_size == 1:
            return super().logits(hidden_rows, out)
        shard_width = self.weights.head.outputs
        local = super().logits(hidden_rows, out.new_empty(len(out), shard_width))
        for columns, shard_logits in zip(out.split(shard_width, dim=1), self._mesh.gather(local), strict=False):
            columns.copy_(shard_logits[:, : columns.shape[1]])
        return out

    def _embed(self, token_ids: Tensor) -> Tensor:
        """Looks up the tokens in this rank's share of the vocabulary, with zeros for others, and sums over ranks."""
        table = self.weights.embedding
        local_ids = token_ids - self._mesh.shard.tp_rank * table.outputs
        clamped_ids = torch.clamp(local_ids, 0, table.outputs - 1)
        is_elsewhere = (clamped_ids != local_ids)[:, None]
        return self._mesh.all_reduce(self.ops.embed(clamped_ids, table).masked_fill_(is_elsewhere, 0))
