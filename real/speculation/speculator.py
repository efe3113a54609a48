"""Has a proposer draft before each step, and has the drafts verified after it.

On a GPU the drafts stay on the device as the step's inputs, and the host waits once, for the step's tokens.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from testbed.config.engine import EngineConfig
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.speculation import count_drafts
from testbed.policy.request import Request
from testbed.real.output_processor import OutputProcessor, RequestState
from testbed.real.runner.model_runner import ModelRunner, PendingStep
from testbed.real.speculation.proposer import Proposer, ScheduledRequest
from testbed.real.speculation.verification import QueuedVerification, Verification
from testbed.real.worker.block_copies import copy_blocks
from testbed.real.worker.transfers import Wait, download, upload


class Speculator:
    """Drafts and verifies for one engine, which then has only one step in flight at a time."""

    @torch.inference_mode()
    def __init__(self, proposer: Proposer, config: EngineConfig, has_graphs: bool = False) -> None:
        self._proposer = proposer
        self._max_drafts = config.draft_tokens
        self._cache = proposer.allocate(config.num_blocks, config.block_size)
        if has_graphs:
            proposer.capture_graphs(self._cache, config)
        self._cache_layers = [layer for tensor in self._cache for layer in tensor]
        # Of the step in flight.
        self._scheduled: list[ScheduledRequest] = []
        self._drafting: list[ScheduledRequest] = []
        # Waits for the drafts that the host does not have yet, which are in the order of the batch.
        self._wait_for_drafts: Wait | None = None
        self._queued: QueuedVerification | None = None

    @torch.inference_mode()
    def page_in(self, blocks: int) -> None:
        for layer in self._cache_layers:
            layer[:, :blocks] = 0

    @torch.inference_mode()
    def draft(self, plan: SchedulerOutput, states: Mapping[Request, RequestState], on_device: bool) -> Tensor | None:
        """Makes the plan's drafts. Call it before the runner starts the plan.

        If the runner takes drafts `on_device`, those that are made there are returned, in the order of the batch.
        """
        self._scheduled = []
        offset = 0
        for chunk in plan.chunks:
            self._scheduled.append(ScheduledRequest(chunk, states[chunk.request], offset))
            offset += chunk.tokens
        self._drafting = [scheduled for scheduled in self._scheduled if scheduled.chunk.drafts]
        self._wait_for_drafts = None
        self._queued = None
        if self._cache_layers:
            copy_blocks(plan.copies, plan.forks, self._cache_layers, "proposer")
        draft_ids = self._propose() if self._drafting else None
        if draft_ids is None:
            return None
        self._wait_for_drafts = download([draft_ids], draft_ids.device)
        if not on_device:
            self._fetch_drafts()
            return None
        # The runner stages these, and the device overwrites them.
        for chunk, state, _ in self._drafting:
            state.drafts = [0] * chunk.drafts
        return draft_ids

    @torch.inference_mode()
    def queue_verification(self, pending: PendingStep, runner: ModelRunner) -> PendingStep:
        """Queues the sampling at the drafts behind a step that runs ahead. Returns the step, to wait for both."""
        if not (self._drafting and runner.runs_ahead):
            return pending
        self._queued = queued = QueuedVerification(self._drafting, runner.scores, runner.sampler)
        queued.queue(self._fetch_drafts)

        def wait() -> list[np.ndarray]:
            queued.wait()
            # These two were queued earlier, and so are in.
            self._fetch_drafts()
            return pending.wait()

        return pending._replace(wait=wait)

    @torch.inference_mode()
    def verify(
        self,
        plan: SchedulerOutput,
        runner: ModelRunner,
        output_processor: OutputProcessor,
        stopped: list[Request],
        tally: Counter[str],
    ) -> ModelRunnerOutput:
        """Adds the tokens behind each accepted draft. Call it once each request has its first token of the step."""
        scores = runner.take_scores()
        num_accepted: dict[Request, int] = {}
        if self._drafting:
            verification = self._queued or Verification(self._drafting, scores, runner.sampler)
            self._queued = None
            num_accepted = verification.run(output_processor, stopped)
        count_drafts(tally, plan, num_accepted, self._max_drafts)
        self._proposer.after_step(self._scheduled, self._cache, scores.states)
        return ModelRunnerOutput(set(stopped), num_accepted)

    def _propose(self) -> Tensor | None:
        """Returns the proposer's drafts in the order of the batch, or None if the requests have them already."""
        most_first = sorted(self._drafting, key=lambda scheduled: -scheduled.chunk.drafts)
        columns = self._proposer.before_step(most_first, self._cache)
        if not columns:
            return None
        column_starts = np.cumsum([0, *map(len, columns)]).tolist()
        row_of = {scheduled.state: row for row, scheduled in enumerate(most_first)}
        order = [start + row_of[state] for chunk, state, _ in self._drafting for start in column_starts[: chunk.drafts]]
        return torch.cat(columns).index_select(0, upload(np.array(order), columns[0].device))

    def _fetch_drafts(self) -> None:
        """Gives the requests the drafts that were made on the device, unless they have them."""
        if not self._wait_for_drafts:
            return
        token_ids = self._wait_for_drafts()[0].tolist()
        self._wait_for_drafts = None
        start = 0
        for chunk, state, _ in self._drafting:
            state.drafts = token_ids[start : start + chunk.drafts]
            start += chunk.drafts
