"""Runs steps. The host stages a plan, and the device does the rest with no word back until the tokens are in.

A sampled token stays on the device as its row's next input, so a step can be queued behind one that is still running.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.policy.core.output import SchedulerOutput
from testbed.policy.request import Request
from testbed.real.lora.slots import AdapterUse
from testbed.real.models.decoder import Model
from testbed.real.output_processor import RequestState
from testbed.real.runner.inputs import InputShape, views_of
from testbed.real.runner.persistent_batch import PersistentBatch, StagedBatch
from testbed.real.runner.sampling import Sampler, SamplingMetadata
from testbed.real.worker.executor import Executor, IncomingKV, StepResult, WorkerStep
from testbed.real.worker.transfers import as_array, download, host_buffer, upload

Wait = Callable[[], list[np.ndarray]]


class PendingStep(NamedTuple):
    # Those that sample.
    generations: list[RequestState]
    draws: SamplingMetadata
    # Waits for the step, and gives what `Sampler.sample` did.
    wait: Wait


class DraftScores(NamedTuple):
    """What speculation needs of a step."""

    # Of every token.
    states: Tensor
    # After each draft, in the order of the batch.
    logits: Tensor
    # Of the requests with drafts.
    rows: np.ndarray


class ModelRunner:
    @torch.inference_mode()
    def __init__(self, model: Model, config: EngineConfig, executor: Executor) -> None:
        self._config, self._device, self.executor = config, model.device, executor
        # A CPU that computes has no core to spare, so there a step runs only when its tokens are waited for.
        self.runs_ahead = model.device.type != "cpu"
        self._batch = batch = PersistentBatch(config)
        self.sampler = Sampler(model.device, batch.num_rows, model.config.vocab_size, model.config.eos_token_ids)
        buffers = (host_buffer(executor.input_size, model.device) for _ in range(config.max_plans_in_flight))
        self._staging = cycle([views_of(buffer, as_array) for buffer in buffers])
        # For steps that are not in it already. Making one for each would take longer than entering it does.
        self._inference_mode = torch.inference_mode()
        self._scores: DraftScores | None = None
        # The sampling of the last step, if it has been put off.
        self._put_off: Callable[[], Wait] | None = None

    def reset(self, seed: int) -> None:
        """Forgets every request."""
        self.executor.forget_steps()
        download([], self._device)()
        self._put_off = None
        self._batch.clear()
        self.sampler.reset(seed)

    def remove_request(self, request: Request) -> None:
        self._batch.vacate(request)

    def take_scores(self) -> DraftScores:
        """Of the step that has just been waited for."""
        scores, self._scores = self._scores, None
        assert scores
        return scores

    def start(
        self,
        plan: SchedulerOutput,
        generations: Mapping[Request, RequestState],
        running: Collection[Request],
        arrivals: Sequence[IncomingKV] = (),
    ) -> PendingStep:
        """Takes the plan that the scheduler has just made. Steps must be waited for in order."""
        if self._put_off:
            self._put_off()
            self._put_off = None
        batch, seqs = self._batch, len(plan.decode_batch) + len(plan.chunks)
        for row in batch.seat(plan, generations, running) if plan.admitted else ():
            self.sampler.add_request(row, batch.generations[row])
        padded = self.executor.padded_size(seqs) if plan.tokens == seqs and not plan.adapter_slots else None
        shape = InputShape(padded or plan.tokens, padded or seqs)
        staging, inputs = next(self._staging)(shape)
        staged = batch.stage(plan, inputs)
        if padded:
            inputs.pad(seqs)
        if self._config.pipeline_parallel_size > 1:
            batch.spell_out(inputs, plan.tokens)
        draws = self.sampler.build_metadata(staged.rows, staged.lengths)
        step = WorkerStep(
            *(shape, staging, bool(padded), staged.max_query_len, staged.max_seq_len, staged.table_changes),
            samples=len(staged.rows),
            draft_indices=staged.draft_indices,
            copies=plan.copies,
            arrivals=arrivals,
            forks=plan.forks,
            adapters=AdapterUse.of(plan) if plan.adapter_slots else None,
        )
        launch = partial(self._launch, self.executor.submit(step), staged, draws)
        return PendingStep(staged.generations, draws, launch() if self.runs_ahead else lambda: launch()())

    def _launch(self, compute: Callable[[], StepResult], staged: StagedBatch, draws: SamplingMetadata) -> Wait:
        if not torch.is_inference_mode_enabled():
            with self._inference_mode:
                return self._launch(compute, staged, draws)
        computed, count = compute(), len(staged.rows)
        if self._config.draft_tokens:
            self._scores = DraftScores(computed.states, computed.logits[count:], np.array(staged.draft_rows, np.intp))
            computed = computed._replace(logits=computed.logits[:count])
        if not count:
            return download([], self._device)
        if not (draws.constrained and self.runs_ahead):
            return self._sample(computed, draws)
        # A grammar needs the step before this one. That has ended once the next is started or this is waited for.
        self._put_off = sample = cache(torch.inference_mode()(partial(self._sample, computed, draws)))
        return lambda: sample()()

    def _sample(self, computed: StepResult, draws: SamplingMetadata) -> Wait:
        _, hidden, logits, keep = computed
        sampled = self.sampler.sample(logits, draws)
        keep(sampled[0])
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
