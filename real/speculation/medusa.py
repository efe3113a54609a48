"""Drafts with Medusa's heads: from the state that gave a token, head i guesses the one i + 1 places after it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from testbed.real.models.config import CheckpointError
from testbed.real.models.decoder import Model
from testbed.real.runner.sampling import argmax
from testbed.real.speculation.heads import Heads
from testbed.real.speculation.proposer import Part, Proposer
from testbed.real.worker.transfers import download, upload
from testbed.real.worker.weight_offloader import total_bytes

# The names of a head's layers and of its last matrix: as Medusa's authors publish them, and as vLLM converts them.
_ORIGINAL = "{head}.{layer}.linear", "{head}.{layer}"
_CONVERTED = "blocks.{head}.layers.{layer}", "lm_heads.{head}"


class Medusa(Proposer):
    method = "medusa"

    def __init__(self, model: Model, stored: Heads, count: int) -> None:
        """Published configurations misstate the number of heads, so the tensors decide. Raises `CheckpointError`."""
        self._model, hidden = model, model.config.hidden_size
        inner, last = _ORIGINAL if stored.has("0.0.linear.weight") or stored.has("0.0.weight") else _CONVERTED
        if stored.config.get("truncated_vocab_size") not in (None, model.config.vocab_size):
            raise CheckpointError("heads with a truncated_vocab_size are not supported.")
        depth = int(stored.is_random)
        while stored.has(inner.format(head=0, layer=depth) + ".weight"):
            depth += 1
        heads = []
        for head in range(count):
            name = last.format(head=0 if stored.config.get("original_lm_head") else head, layer=depth)
            if head and not (stored.is_random or stored.has(inner.format(head=head, layer=0) + ".weight")):
                raise CheckpointError(f"it has only {head} heads. Lower num_speculative_tokens.")
            layers = [stored.matrix(inner.format(head=head, layer=at), hidden, hidden) for at in range(depth)]
            heads.append((*layers, stored.matrix(name, model.config.vocab_size, hidden)))
        self.weights = tuple(heads)
        self.draft_bytes = total_bytes(heads[0])

    def after(self, parts: Sequence[Part], cache: tuple[Tensor, ...], states: Tensor) -> None:
        if not (parts := [part for part in parts if part.chunk.samples]):
            return
        ops, device, columns = self._model.ops, self._model.device, []
        places = [at + len(generation.token_ids) - 2 - chunk.start for chunk, generation, at in parts]
        states = states.index_select(0, upload(np.array(places), device))
        logits = self._model.allocate_logits(len(parts))
        for *layers, last in self.weights:
            own = states
            for layer in layers:
                own = own + functional.silu(ops.linear(own, layer))
            columns.append(argmax(ops.project(own, last, logits)))
        for part, drafts in zip(parts, download([torch.stack(columns, dim=1)], device)()[0].tolist(), strict=True):
            part.generation.drafts = drafts
