"""Drafts with a smaller model of the same vocabulary."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.real.models.decoder import Model
from testbed.real.runner.sampling import argmax
from testbed.real.speculation.proposer import DraftInputBuilder, Proposer, ScheduledRequest, draft_sequentially
from testbed.real.worker.graphs.runner import GraphRunner
from testbed.real.worker.weight_offloader import total_bytes


class DraftModel(Proposer):
    """Runs the draft model once for each draft.

    A step's last draft never passes through it, so its next pass starts a token early. Only a draft that fills a
    block is made up for at once, since other requests may hit that block.
    """

    method = "draft_model"

    def __init__(self, model: Model) -> None:
        self._model = model
        self.captured_model = model
        self._forward = model.forward
        self.weights = model.weights
        self.draft_bytes = total_bytes(model.weights.read_each_step)

    def allocate(self, num_blocks: int, block_size: int) -> tuple[Tensor, ...]:
        kv = self._model.allocate_kv(num_blocks, block_size)
        assert isinstance(kv, Tensor)
        return (kv,)

    def capture_graphs(self, cache: tuple[Tensor, ...], config: EngineConfig) -> None:
        self._forward = GraphRunner.for_draft_model(self._model, cache[0], config).forward

    def drop_graphs(self) -> None:
        self._forward = self._model.forward

    def before_step(self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...]) -> list[Tensor]:
        (kv,) = cache
        builder = DraftInputBuilder(requests, kv)
        starts = np.array([scheduled.chunk.start for scheduled in requests])
        drafted: list[Tensor] = []

        def draft_next(position: int, count: int) -> Tensor:
            if position == 0:
                hidden_states = self._forward_known(requests, builder, starts, starts + 1, kv)
            else:
                inputs, batch = builder.batch(starts[:count] + position, starts[:count] + position + 1)
                hidden_states = self._forward(drafted[-1][:count], inputs.positions, kv, batch)
            drafted.append(argmax(self._model.logits(hidden_states)).int())
            return drafted[-1]

        return draft_sequentially(requests, draft_next)

    def after_step(
        self, requests: Sequence[ScheduledRequest], cache: tuple[Tensor, ...], hidden_states: Tensor
    ) -> None:
        """Computes the KV that drafting has not: of prompts, and of an accepted last draft that fills a block."""
        (kv,) = cache
        block_size = kv.shape[-2]
        lagging = []
        spans = []
        for scheduled in requests:
            chunk = scheduled.chunk
            end = chunk.start + chunk.tokens
            kept_all_drafts = len(scheduled.state.token_ids) > end
            if not chunk.drafts or (kept_all_drafts and end % block_size == 0):
                lagging.append(scheduled)
                spans.append((chunk.start + chunk.drafts, end))
        if lagging:
            starts, ends = np.array(spans).T
            self._forward_known(lagging, DraftInputBuilder(lagging, kv), starts, ends, kv)

    def _forward_known(
        self,
        requests: Sequence[ScheduledRequest],
        builder: DraftInputBuilder,
        starts: np.ndarray,
        ends: np.ndarray,
        kv: Tensor,
    ) -> Tensor:
        """Passes a span of each request's known tokens through the model, and returns the last state of each."""
        # Inside a block, the token before the span may be a last draft, which has not been through.
        starts = np.where(starts % builder.block_size > 0, starts - 1, starts)
        token_ids = []
        for scheduled, start, end in zip(requests, starts, ends, strict=True):
            token_ids += scheduled.state.token_ids[start:end]
        inputs, batch = builder.batch(starts, ends, token_ids)
        hidden_states = self._forward(inputs.known_ids, inputs.positions, kv, batch)
        return hidden_states.index_select(0, inputs.logits_indices)
