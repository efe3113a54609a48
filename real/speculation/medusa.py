"""Drafts with Medusa's heads: from the state that gave a token, head i guesses the one i + 1 places after it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from testbed.real.models.config import CheckpointError
from testbed.real.models.decoder import Model
from testbed.real.runner.sampling import argmax
from testbed.real.speculation.head_checkpoint import HeadCheckpoint
from testbed.real.speculation.proposer import Proposer, ScheduledRequest, draft_sequentially
from testbed.real.worker.transfers import upload
from testbed.real.worker.weight_offloader import total_bytes


class _TensorNames(NamedTuple):
    """The patterns for a head's residual layers, and for its output matrix."""

    layer: str
    output: str


# As Medusa's authors publish them, and as vLLM converts them.
_ORIGINAL_NAMES = _TensorNames("{head}.{layer}.linear", "{head}.{layer}")
_VLLM_NAMES = _TensorNames("blocks.{head}.layers.{layer}", "lm_heads.{head}")


class Medusa(Proposer):
    """Drafts all positions at once after a step, with one head for each."""

    method = "medusa"

    def __init__(self, model: Model, checkpoint: HeadCheckpoint, num_drafts: int) -> None:
        """Loads the heads. Published configs misstate their number, so the tensors decide. Raises `CheckpointError`."""
        self._model = model
        hidden_size = model.config.hidden_size
        vocab_size = model.config.vocab_size
        if checkpoint.config.get("truncated_vocab_size") not in (None, vocab_size):
            raise CheckpointError("heads with a truncated_vocab_size are not supported.")
        is_original = checkpoint.has("0.0.linear.weight") or checkpoint.has("0.0.weight")
        names = _ORIGINAL_NAMES if is_original else _VLLM_NAMES

        def has_layer(head: int, layer: int) -> bool:
            return checkpoint.has(names.layer.format(head=head, layer=layer) + ".weight")

        depth = 1 if checkpoint.is_random else 0
        while has_layer(0, depth):
            depth += 1
        heads = []
        for head in range(num_drafts):
            if head and not checkpoint.is_random and not has_layer(head, 0):
                raise CheckpointError(f"it has only {head} heads. Lower num_speculative_tokens.")
            layer_names = [names.layer.format(head=head, layer=layer) for layer in range(depth)]
            layers = [checkpoint.matrix(name, hidden_size, hidden_size) for name in layer_names]
            output_head = 0 if checkpoint.config.get("original_lm_head") else head
            output = checkpoint.matrix(names.output.format(head=output_head, layer=depth), vocab_size, hidden_size)
            heads.append((*layers, output))
        self.weights = tuple(heads)
        self.draft_bytes = total_bytes(heads[0])
        # For a request that has come from another replica with some of its answer, and has had no step here.
        self._blind_guess = torch.zeros(num_drafts, dtype=torch.int32, device=model.device)

    def before_step(self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...]) -> list[Tensor]:
        guesses = [scheduled.state.device_drafts for scheduled in requests]
        drafts = torch.stack([self._blind_guess if guess is None else guess for guess in guesses], dim=1)
        return draft_sequentially(requests, lambda position, count: drafts[position, :count])

    def after_step(
        self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...], hidden_states: Tensor
    ) -> None:
        requests = [scheduled for scheduled in requests if scheduled.chunk.samples]
        if not requests:
            return
        ops = self._model.ops
        device = self._model.device
        # The state that gave a request's last token is that of the token before it.
        rows = [offset + len(state.token_ids) - 2 - chunk.start for chunk, state, offset in requests]
        hidden_states = hidden_states.index_select(0, upload(np.array(rows), device))
        logits = self._model.allocate_logits(len(requests))
        columns = []
        for *layers, output in self.weights:
            x = hidden_states
            for layer in layers:
                x = x + functional.silu(ops.linear(x, layer))
            columns.append(argmax(ops.project(x, output, logits)))
        for scheduled, drafts in zip(requests, torch.stack(columns, dim=1).int().unbind(), strict=True):
            scheduled.state.device_drafts = drafts
