"""Computes steps. The host stages a plan, and the device does the rest with no word back until the tokens are in.

A sampled token stays on the device as its row's next input, so a step can be queued behind one that is still running.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.policy.plan import Plan
from testbed.policy.request import Request
from testbed.real.batch import PersistentBatch, Staged
from testbed.real.block_copies import copy_blocks
from testbed.real.generation import Generation
from testbed.real.graphs import Graphs
from testbed.real.inputs import Inputs, Shape
from testbed.real.lora.slots import AdapterSlots
from testbed.real.models.decoder import Model
from testbed.real.sampling import Draws, Sampler
from testbed.real.transfers import download, host_buffer, upload

Wait = Callable[[], list[np.ndarray]]


class Started(NamedTuple):
    # Those that sample.
    generations: list[Generation]
    draws: Draws
    # Waits for the step, and gives what `Sampler.sample` did.
    wait: Wait


class Scores(NamedTuple):
    """What speculation needs of a step."""

    # Of every token.
    states: Tensor
    # After each draft, in the order of the batch.
    logits: Tensor
    # Of the requests with drafts.
    rows: np.ndarray


def _views(buffer: Tensor, kind: Callable[[Tensor], np.ndarray | Tensor]) -> Callable[[Shape], tuple[Tensor, Inputs]]:
    """Gives the part of a buffer that a shape takes, and the inputs in it. Most steps have the last one's shape."""
    return lru_cache(64)(lambda shape: (buffer[: shape.size], Inputs.over(kind(buffer), shape)))


class Runner:
    @torch.inference_mode()
    def __init__(
        self, model: Model, config: EngineConfig, graph_sizes: Sequence[int] = (), adapters: AdapterSlots | None = None
    ) -> None:
        self._model, self._config, self._device = model, config, model.device
        self._adapters = adapters
        # A CPU that computes has no core to spare, so there a step runs only when its tokens are waited for.
        self.runs_ahead = model.device.type != "cpu"
        self.kv = model.allocate_kv(config.num_blocks, config.block_size)
        self._batch = batch = PersistentBatch(config)
        self.sampler = Sampler(model.device, batch.num_rows, model.config.vocab_size, model.config.eos_token_ids)
        tokens = min(config.max_num_batched_tokens, batch.num_rows * config.max_model_len)
        size = Shape(max([tokens, *graph_sizes]), max([batch.num_rows, *graph_sizes])).size
        self._staging = cycle(
            [_views(host_buffer(size, model.device), Tensor.numpy) for _ in range(config.max_plans_in_flight)]
        )
        # Each row's last sample, and then the inputs, which begin with the ids that the host knows.
        self._ids = torch.zeros(batch.num_rows + size, dtype=torch.int32, device=model.device)
        self._on_device = _views(self._ids[batch.num_rows :], Tensor.detach)
        self._tables = torch.zeros(batch.num_rows, batch.width, dtype=torch.int32, device=model.device)
        self._flat_tables = self._tables.view(-1)
        self._logits = model.allocate_logits(min(tokens, batch.num_rows * (1 + config.draft_tokens)))
        self._scores: Scores | None = None
        # The sampling of the last step, if it has been put off.
        self._put_off: Callable[[], Wait] | None = None
        self._graphs = Graphs(graph_sizes, self._blank, self._forward_padded) if graph_sizes else None

    def reset(self, seed: int) -> None:
        """Forgets every request."""
        download([], self._device)()
        self._put_off = None
        self._batch.clear()
        self.sampler.reset(seed)

    def vacate(self, request: Request) -> None:
        self._batch.vacate(request)

    def take_scores(self) -> Scores:
        """Of the step that has just been waited for."""
        scores, self._scores = self._scores, None
        assert scores
        return scores

    def start(self, plan: Plan, generations: Mapping[Request, Generation], running: Collection[Request]) -> Started:
        """Takes the plan that the scheduler has just made. Steps must be waited for in order."""
        if self._put_off:
            self._put_off()
            self._put_off = None
        batch, seqs = self._batch, len(plan.cohort) + len(plan.chunks)
        for row in batch.seat(plan, generations, running) if plan.admitted else ():
            self.sampler.seat(row, batch.generations[row])
        padded = (
            self._graphs.size_for(seqs) if self._graphs and plan.tokens == seqs and not plan.adapter_slots else None
        )
        shape = Shape(padded or plan.tokens, padded or seqs)
        staging, inputs = next(self._staging)(shape)
        staged = batch.stage(plan, inputs)
        if padded:
            inputs.pad(seqs)
        draws = self.sampler.draws(staged.rows, staged.lengths)
        launch = partial(self._launch, plan, staging, shape, padded, staged, draws)
        return Started(staged.generations, draws, launch() if self.runs_ahead else lambda: launch()())

    @torch.inference_mode()
    def _launch(
        self, plan: Plan, staging: Tensor, shape: Shape, padded: int | None, staged: Staged, draws: Draws
    ) -> Wait:
        if plan.copies or plan.forks:
            copy_blocks(plan, self.kv.unbind(), "model")
        buffer, inputs = self._on_device(shape)
        buffer.copy_(staging, non_blocking=True)
        if staged.table_changes is not None:
            places, blocks = (upload(own, self._device) for own in staged.table_changes)
            self._flat_tables.index_copy_(0, places, blocks)
        if self._graphs and padded:
            hidden = self._graphs.replay(padded)
        else:
            model = self._adapters.model_for(plan) if self._adapters and plan.adapter_slots else self._model
            hidden = self._forward(model, inputs, staged.max_query_len, staged.max_seq_len)
        states, count, drafts = hidden, len(staged.rows), len(staged.drafts_at)
        if count < len(hidden):
            places = inputs.sample_at[:count]
            if drafts:
                places = torch.cat([places, upload(np.array(staged.drafts_at, np.int32), self._device)])
            hidden = hidden.index_select(0, places)
        logits = self._logits[: count + drafts]
        if self._config.draft_tokens:
            self._scores = Scores(states, logits[count:], np.array(staged.draft_rows, np.intp))
        if not count:
            return download([], self._device)
        logits = self._model.logits(hidden, logits)
        logits = logits[:count] if drafts else logits
        if not (draws.constrained and self.runs_ahead):
            return self._sample(hidden, logits, inputs, draws)
        # A grammar needs the step before this one. That has ended once the next is started or this is waited for.
        self._put_off = sample = cache(partial(self._sample, hidden, logits, inputs, draws))
        return lambda: sample()()

    @torch.inference_mode()
    def _sample(self, hidden: Tensor, logits: Tensor, inputs: Inputs, draws: Draws) -> Wait:
        sampled = self.sampler.sample(logits, draws)
        self._ids.index_copy_(0, inputs.sample_rows[: len(logits)].long(), sampled[0].int())
        if not draws.pooling:
            return download(sampled, self._device)
        places, generations = zip(*draws.pooling, strict=True)
        wait = download(
            [hidden.index_select(0, upload(np.array(places), self._device)).float(), *sampled], self._device
        )

        def wait_and_pool() -> list[np.ndarray]:
            states, *rest = wait()
            for generation, state in zip(generations, states, strict=True):
                generation.embedding = state
            return rest

        return wait_and_pool

    def _forward(self, model: Model, inputs: Inputs, max_query_len: int, max_seq_len: int) -> Tensor:
        batch = inputs.attention(self._tables, max_query_len, max_seq_len)
        return model.forward(self._ids.index_select(0, inputs.sources), inputs.positions, self.kv, batch)

    def _forward_padded(self, size: int) -> Tensor:
        return self._forward(self._model, self._on_device(Shape(size, size))[1], 1, self._config.max_model_len)

    def _blank(self, size: int) -> None:
        values = np.zeros(Shape(size, size).size, np.int32)
        Inputs.over(values, Shape(size, size)).pad(0)
        self._on_device(Shape(size, size))[0].copy_(upload(values, self._device))
