"""Verifies drafts by exact rejection sampling.

A draft is its proposer's likeliest token. So it is accepted with the model's probability of it, and otherwise a token
is drawn from the rest: which is to sample as usual, and see whether the draft comes up. One pass gives the logits at
every draft, and the usual sampler goes through them position by position, for the requests that have kept all so far.
Penalties, grammars, seeds and stops therefore act just as they do without drafts.
"""

from collections import Counter
from collections.abc import Mapping
from itertools import count

import numpy as np
import torch

from testbed.config.engine import EngineConfig
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.speculation import count_drafts
from testbed.policy.request import Request
from testbed.real.output_processor import OutputProcessor, RequestState
from testbed.real.runner.model_runner import ModelRunner
from testbed.real.speculation.proposer import Proposer, ScheduledRequest
from testbed.real.worker.block_copies import copy_blocks
from testbed.real.worker.transfers import download, upload


class Speculator:
    """Drafts and verifies for one engine, which then has only one step in flight at a time."""

    @torch.inference_mode()
    def __init__(self, proposer: Proposer, config: EngineConfig) -> None:
        self._proposer = proposer
        self._max_drafts = config.draft_tokens
        self._cache = proposer.allocate(config.num_blocks, config.block_size)
        self._cache_layers = [layer for tensor in self._cache for layer in tensor]
        # Of the step in flight.
        self._scheduled: list[ScheduledRequest] = []

    @torch.inference_mode()
    def page_in(self, blocks: int) -> None:
        for layer in self._cache_layers:
            layer[:, :blocks] = 0

    @torch.inference_mode()
    def draft(self, plan: SchedulerOutput, states: Mapping[Request, RequestState]) -> None:
        """Makes the plan's drafts. Call it before the runner starts the plan."""
        self._scheduled = []
        offset = 0
        for chunk in plan.chunks:
            self._scheduled.append(ScheduledRequest(chunk, states[chunk.request], offset))
            offset += chunk.tokens
        if self._cache_layers:
            copy_blocks(plan.copies, plan.forks, self._cache_layers, "proposer")
        if plan.drafts:
            drafting = [scheduled for scheduled in self._scheduled if scheduled.chunk.drafts]
            drafting.sort(key=lambda scheduled: -scheduled.chunk.drafts)
            self._proposer.before_step(drafting, self._cache)

    @torch.inference_mode()
    def verify(
        self,
        plan: SchedulerOutput,
        runner: ModelRunner,
        output_processor: OutputProcessor,
        stopped: list[Request],
        tally: Counter[str],
    ) -> ModelRunnerOutput:
        """Samples on behind each accepted draft. Call it once each request has its first token of the step."""
        hidden_states, draft_logits, batch_rows = runner.take_scores()
        drafting = [scheduled for scheduled in self._scheduled if scheduled.chunk.drafts]
        logits_starts = np.cumsum([0, *(scheduled.chunk.drafts for scheduled in drafting)])
        num_accepted: dict[Request, int] = {}
        # The indices in `drafting` of the requests that have kept all their drafts so far.
        active = list(range(len(drafting)))
        for position in count():
            ended = set(stopped)
            active = [i for i in active if _accepts(drafting[i], position) and drafting[i].chunk.request not in ended]
            if not active:
                break
            states = [drafting[i].state for i in active]
            num_accepted |= {state.request: position + 1 for state in states}
            lengths = np.array([len(state.token_ids) for state in states])
            metadata = runner.sampler.build_metadata(batch_rows[active], lengths)
            logits = draft_logits.index_select(0, upload(logits_starts[active] + position, draft_logits.device))
            wait = download(runner.sampler.sample(logits, metadata), logits.device)
            stopped += output_processor.process_outputs(states, metadata.settings, wait(), set())
        count_drafts(tally, plan, num_accepted, self._max_drafts)
        self._proposer.after_step(self._scheduled, self._cache, hidden_states)
        return ModelRunnerOutput(set(stopped), num_accepted)


def _accepts(scheduled: ScheduledRequest, position: int) -> bool:
    """Whether the token just sampled is the draft at that position, and the request has room for another."""
    chunk, state, _ = scheduled
    if position >= chunk.drafts:
        return False
    return state.token_ids[-1] == state.drafts[position] and len(state.token_ids) < chunk.request.stop_length
