"""Verifies drafts by exact rejection sampling.

A draft is its proposer's likeliest token. So it is accepted with the model's probability of it, and otherwise a token
is drawn from the rest: which is to sample as usual, and see whether the draft comes up. One pass gives the logits at
every draft, and the usual sampler goes through them position by position, for the requests that have kept all so far.
Penalties, grammars, seeds and stops therefore act just as they do without drafts.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count

import numpy as np
import torch

from testbed.config.engine import EngineConfig
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.speculation import count_drafts
from testbed.policy.request import Request
from testbed.real.output_processor import OutputProcessor, RequestState
from testbed.real.runner.model_runner import ModelRunner
from testbed.real.speculation.proposer import Part, Proposer
from testbed.real.worker.block_copies import copy_blocks
from testbed.real.worker.transfers import download, upload


class Speculator:
    """One engine's. Only one step is in flight at a time."""

    @torch.inference_mode()
    def __init__(self, proposer: Proposer, config: EngineConfig) -> None:
        self._proposer, self._most = proposer, config.draft_tokens
        self._cache = proposer.allocate(config.num_blocks, config.block_size)
        self._layers = [layer for own in self._cache for layer in own]
        self._parts: list[Part] = []

    @torch.inference_mode()
    def page_in(self, blocks: int) -> None:
        for layer in self._layers:
            layer[:, :blocks] = 0

    @torch.inference_mode()
    def draft(self, plan: SchedulerOutput, generations: Mapping[Request, RequestState]) -> None:
        """Comes before the runner starts the plan."""
        self._parts = list(_parts(plan, generations))
        if self._layers:
            copy_blocks(plan.copies, plan.forks, self._layers, "proposer")
        if plan.drafts:
            drafting = sorted((own for own in self._parts if own.chunk.drafts), key=lambda own: -own.chunk.drafts)
            self._proposer.before(drafting, self._cache)

    @torch.inference_mode()
    def verify(
        self,
        plan: SchedulerOutput,
        runner: ModelRunner,
        ledger: OutputProcessor,
        stopped: list[Request],
        tally: Counter[str],
    ) -> ModelRunnerOutput:
        """Comes once the ledger has each request's first token of the step."""
        states, logits, rows = runner.take_scores()
        drafting = [part for part in self._parts if part.chunk.drafts]
        first_logits = np.cumsum([0, *(part.chunk.drafts for part in drafting)])
        accepted: dict[Request, int] = {}
        going = list(range(len(drafting)))
        for at in count():
            ended = set(stopped)
            going = [own for own in going if _accepts(drafting[own], at) and drafting[own].chunk.request not in ended]
            if not going:
                break
            generations = [drafting[own].generation for own in going]
            accepted |= {own.request: at + 1 for own in generations}
            draws = runner.sampler.build_metadata(rows[going], np.array([len(own.token_ids) for own in generations]))
            own_logits = logits.index_select(0, upload(first_logits[going] + at, logits.device))
            sampled = download(runner.sampler.sample(own_logits, draws), logits.device)()
            stopped += ledger.enter(generations, draws.settings, sampled, set())
        count_drafts(tally, plan, accepted, self._most)
        self._proposer.after(self._parts, self._cache, states)
        return ModelRunnerOutput(set(stopped), accepted)


def _parts(plan: SchedulerOutput, generations: Mapping[Request, RequestState]) -> Iterator[Part]:
    at = 0
    for chunk in plan.chunks:
        yield Part(chunk, generations[chunk.request], at)
        at += chunk.tokens


def _accepts(part: Part, at: int) -> bool:
    chunk, known = part.chunk, part.generation.token_ids
    return at < chunk.drafts and known[-1] == part.generation.drafts[at] and len(known) < chunk.request.stop_length
