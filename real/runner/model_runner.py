"""Runs steps. The host stages each one, and the device does the rest with no word back until the tokens are in.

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
from testbed.real.runner.inputs import InputShape, cached_views
from testbed.real.runner.persistent_batch import PersistentBatch, StagedBatch
from testbed.real.runner.sampling import Sampler, SamplingMetadata
from testbed.real.worker.executor import Executor, IncomingKV, StepResult, WorkerStep
from testbed.real.worker.transfers import Wait, as_array, download, host_buffer, synchronize, upload
from testbed.real.worker.worker import Worker


class PendingStep(NamedTuple):
    """A step that has been started, and whose tokens have not been fetched."""

    # The requests that sample.
    request_states: list[RequestState]
    sampling_metadata: SamplingMetadata
    # Waits for the step, and returns what `Sampler.sample` did.
    wait: Wait


class DraftScores(NamedTuple):
    """What speculation needs of a step."""

    # The final state of every token.
    states: Tensor
    # The logits after each draft, in the order of the batch.
    logits: Tensor
    # The rows of the requests with drafts.
    rows: np.ndarray


class ModelRunner:
    """Stages each `SchedulerOutput`, has the executor compute it, and samples from the logits."""

    @torch.inference_mode()
    def __init__(self, model: Model, config: EngineConfig, executor: Executor) -> None:
        self._config = config
        self._device = model.device
        self.executor = executor
        # A CPU that computes has no core to spare, so there a step runs only when its tokens are waited for.
        self.runs_ahead = model.device.type != "cpu"
        self._batch = PersistentBatch(config)
        self.sampler = Sampler(model.device, self._batch.num_rows, model.config.vocab_size, model.config.eos_token_ids)
        buffers = [host_buffer(executor.input_size, model.device) for _ in range(config.max_plans_in_flight)]
        self._staging_buffers = cycle([cached_views(buffer, as_array) for buffer in buffers])
        # For steps that are not in it already. Making one for each would take longer than entering it does.
        self._inference_mode = torch.inference_mode()
        self._scores: DraftScores | None = None
        # The last step's sampling, if it is waiting for a grammar.
        self._deferred_sampling: Callable[[], Wait] | None = None

    def reset(self, seed: int) -> None:
        """Forgets every request."""
        self.executor.forget_steps()
        synchronize(self._device)
        self._deferred_sampling = None
        self._batch.clear()
        self.sampler.reset(seed)

    def remove_request(self, request: Request) -> None:
        self._batch.remove_request(request)

    @property
    def scores(self) -> DraftScores:
        """The scores of the last step that was launched."""
        assert self._scores
        return self._scores

    @property
    def takes_device_drafts(self) -> bool:
        """Whether `start` takes `draft_ids`. Other ranks get their inputs from the host."""
        return self.runs_ahead and isinstance(self.executor, Worker)

    def take_scores(self) -> DraftScores:
        """Returns the scores of the step that has just been waited for, and lets go of them."""
        scores = self.scores
        self._scores = None
        return scores

    def start(
        self,
        plan: SchedulerOutput,
        states: Mapping[Request, RequestState],
        running: Collection[Request],
        arrivals: Sequence[IncomingKV] = (),
        draft_ids: Tensor | None = None,
    ) -> PendingStep:
        """Starts the step that has just been scheduled. Steps must be waited for in order.

        Any `draft_ids` are on the device, and stand in for the requests' `drafts`.
        """
        if self._deferred_sampling:
            self._deferred_sampling()
            self._deferred_sampling = None
        batch = self._batch
        if plan.admitted:
            for row in batch.add_requests(plan.admitted, states, running):
                self.sampler.add_request(row, batch.state_by_row[row])
        step, staged = self._prepare_inputs(plan, arrivals)
        if draft_ids is not None:
            step = step._replace(draft_ids=draft_ids)
        metadata = self.sampler.build_metadata(staged.rows, staged.lengths)
        launch = partial(self._launch, self.executor.submit(step), staged, metadata)
        if self.runs_ahead:
            return PendingStep(staged.request_states, metadata, launch())
        return PendingStep(staged.request_states, metadata, partial(_start_and_wait, launch))

    def _prepare_inputs(self, plan: SchedulerOutput, arrivals: Sequence[IncomingKV]) -> tuple[WorkerStep, StagedBatch]:
        """Stages the step in the next host buffer, padded to a graph's size if a graph can run it."""
        num_seqs = len(plan.decode_batch) + len(plan.chunks)
        adapters = None
        padded_size = None
        if plan.adapter_slots:
            adapters = AdapterUse.of(plan)
        elif plan.tokens == num_seqs:
            padded_size = self.executor.padded_size(num_seqs)
        shape = InputShape(padded_size or plan.tokens, padded_size or num_seqs)
        buffer, inputs = next(self._staging_buffers)(shape)
        staged = self._batch.stage(plan, inputs)
        if padded_size:
            inputs.pad(num_seqs)
        if self._config.pipeline_parallel_size > 1:
            self._batch.take_ids_from_host(inputs, plan.tokens)
        step = WorkerStep(
            shape=shape,
            inputs=buffer,
            padded=bool(padded_size),
            max_query_len=staged.max_query_len,
            max_seq_len=staged.max_seq_len,
            table_changes=staged.table_changes,
            samples=len(staged.rows),
            draft_indices=staged.draft_indices,
            copies=plan.copies,
            arrivals=arrivals,
            forks=plan.forks,
            adapters=adapters,
        )
        return step, staged

    def _launch(self, compute: Callable[[], StepResult], staged: StagedBatch, metadata: SamplingMetadata) -> Wait:
        """Queues the forward pass and the sampling on the device."""
        if not torch.is_inference_mode_enabled():
            with self._inference_mode:
                return self._launch(compute, staged, metadata)
        result = compute()
        num_samples = len(staged.rows)
        if self._config.draft_tokens:
            draft_rows = np.array(staged.draft_rows, np.intp)
            self._scores = DraftScores(result.hidden_states, result.logits[num_samples:], draft_rows)
            result = result._replace(logits=result.logits[:num_samples])
        if not num_samples:
            return download([], self._device)
        # An engine that speculates has no earlier step in flight.
        if not (metadata.constrained and self.runs_ahead) or self._config.draft_tokens:
            return self._sample(result, metadata)
        # A grammar needs the tokens of the step before. They are in once the next is started or this is waited for,
        # so whichever comes first samples.
        sample_once = cache(torch.inference_mode()(partial(self._sample, result, metadata)))
        self._deferred_sampling = sample_once
        return partial(_start_and_wait, sample_once)

    def _sample(self, result: StepResult, metadata: SamplingMetadata) -> Wait:
        """Samples, and starts to download the tokens and the embeddings of any requests that pool."""
        sampled = self.sampler.sample(result.logits, metadata)
        result.store_samples(sampled[0])
        if not metadata.pooling:
            return download(sampled, self._device)
        indices, states = zip(*metadata.pooling, strict=True)
        pooled = result.sample_hidden_states.index_select(0, upload(np.array(indices), self._device))
        wait = download([pooled.float(), *sampled], self._device)

        def wait_and_pool() -> list[np.ndarray]:
            embeddings, *sampled_on_host = wait()
            for state, embedding in zip(states, embeddings, strict=True):
                state.embedding = embedding
            return sampled_on_host

        return wait_and_pool


def _start_and_wait(start: Callable[[], Wait]) -> list[np.ndarray]:
    wait = start()
    return wait()
