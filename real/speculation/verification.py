"""Samples behind each accepted draft, by exact rejection sampling.

A draft is its proposer's likeliest token. So it is accepted with the model's probability of it, and otherwise a token
is drawn from the rest: which is to sample as usual, and see whether the draft comes up. One pass gives the logits at
every draft, and the usual sampler goes through them position by position. Penalties, grammars, seeds and stops
therefore act just as they do without drafts.
"""

from collections.abc import Callable, Sequence
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from testbed.policy.request import Request
from testbed.real.output_processor import OutputProcessor
from testbed.real.runner.model_runner import DraftScores
from testbed.real.runner.sampling import Sampler, SamplingMetadata
from testbed.real.speculation.proposer import ScheduledRequest
from testbed.real.structured.constraints import Constraint
from testbed.real.worker.transfers import Values, download, upload


class _SampledAhead(NamedTuple):
    """The samples at one position, for every request with a draft there."""

    # Of those requests, among all that have drafts.
    indices: list[int]
    metadata: SamplingMetadata
    # The seeded generators' states from before it.
    generator_states: dict[int, Tensor]
    sampled: Sequence[Values]


class Verification:
    """Verifies one step's drafts, and samples only behind those that were accepted. That suits a CPU."""

    def __init__(self, drafting: list[ScheduledRequest], scores: DraftScores, sampler: Sampler) -> None:
        """`drafting` are the requests with drafts, in the order of the batch."""
        self._drafting = drafting
        self._logits = scores.logits
        self._rows = scores.rows
        self._sampler = sampler
        self._logits_starts = np.cumsum([0, *(scheduled.chunk.drafts for scheduled in drafting)])
        self._first_lengths = np.array([scheduled.chunk.start + 1 for scheduled in drafting])
        self._num_positions = max(scheduled.chunk.drafts for scheduled in drafting)

    def run(self, output_processor: OutputProcessor, stopped: list[Request]) -> dict[Request, int]:
        """Gives the requests their further tokens, and adds to `stopped`. Returns how many drafts each accepted.

        Each request must have its first token of the step.
        """
        drafting = self._drafting
        num_accepted: dict[Request, int] = {}
        # The indices of the requests that have kept all their drafts so far.
        active = list(range(len(drafting)))
        for position in range(self._num_positions):
            ended = set(stopped)
            active = [i for i in active if _accepts(drafting[i], position) and drafting[i].chunk.request not in ended]
            num_accepted |= {drafting[i].chunk.request: position + 1 for i in active}
            stopped += self._append_samples(position, active, output_processor)
        return num_accepted

    def _append_samples(self, position: int, active: list[int], output_processor: OutputProcessor) -> list[Request]:
        """Gives each active request the token that follows its draft at that position. Returns those that stop."""
        if not active:
            return []
        metadata = self._metadata(position, active)
        wait = download(self._sample(position, active, metadata), self._logits.device)
        states = [self._drafting[i].state for i in active]
        return output_processor.process_outputs(states, metadata.settings, wait(), set())

    def _metadata(self, position: int, indices: list[int]) -> SamplingMetadata:
        return self._sampler.build_metadata(self._rows[indices], self._first_lengths[indices] + position + 1)

    def _sample(self, position: int, indices: list[int], metadata: SamplingMetadata) -> list[Values]:
        logits_rows = upload(self._logits_starts[indices] + position, self._logits.device)
        return self._sampler.sample(self._logits.index_select(0, logits_rows), metadata)


class QueuedVerification(Verification):
    """Samples behind every draft, as if all were accepted, so that a GPU need not report back between positions.

    What a request sampled behind a rejected draft is dropped, and leaves no trace in its penalties or its generator.
    """

    def queue(self, fetch_drafts: Callable[[], object]) -> None:
        """Queues the sampling behind the step. `fetch_drafts` brings the drafts to the host, as a grammar needs."""
        self._ahead: list[_SampledAhead] = []
        constraints = {i: state.constraint for i, (_, state, _) in enumerate(self._drafting) if state.constraint}
        if constraints:
            # The step's forward pass is queued behind the drafts, so the device has work while the host waits.
            fetch_drafts()
        for position in range(self._num_positions):
            indices = [i for i, scheduled in enumerate(self._drafting) if scheduled.chunk.drafts > position]
            metadata = self._metadata(position, indices)
            if metadata.constrained:
                metadata = metadata._replace(constrained=self._advance(constraints, position, indices))
            generator_states = {index: generator.get_state() for index, generator in metadata.generators.items()}
            sampled = self._sample(position, indices, metadata)
            self._ahead.append(_SampledAhead(indices, metadata, generator_states, sampled))
        self._wait = download([values for ahead in self._ahead for values in ahead.sampled], self._logits.device)

    def wait(self) -> None:
        """Waits for the samples, and so for the whole step."""
        arrays = iter(self._wait())
        self._ahead = [ahead._replace(sampled=list(islice(arrays, len(ahead.sampled)))) for ahead in self._ahead]

    def run(self, output_processor: OutputProcessor, stopped: list[Request]) -> dict[Request, int]:
        num_accepted = super().run(output_processor, stopped)
        accepted_counts = np.array([num_accepted.get(scheduled.chunk.request, 0) for scheduled in self._drafting])
        # From the last, so that each generator ends as it was before its first dropped sample.
        for position, ahead in reversed(list(enumerate(self._ahead))):
            is_dropped = accepted_counts[ahead.indices] <= position
            self._sampler.take_back(ahead.metadata, np.asarray(ahead.sampled[0]), is_dropped, ahead.generator_states)
        return num_accepted

    def _append_samples(self, position: int, active: list[int], output_processor: OutputProcessor) -> list[Request]:
        if not active:
            return []
        indices, metadata, _, sampled = self._ahead[position]
        states = [self._drafting[i].state for i in indices]
        dropped = set(compress(states, np.isin(indices, active, invert=True)))
        for row, advanced in metadata.constrained:
            state = states[row]
            if state.constraint and advanced.error and state not in dropped:
                state.constraint.error = advanced.error
        return output_processor.process_outputs(states, metadata.settings, list(map(np.asarray, sampled)), dropped)

    def _advance(
        self, constraints: dict[int, Constraint], position: int, indices: list[int]
    ) -> list[tuple[int, Constraint]]:
        """Replaces each constraint with one that has taken the draft at that position. Returns them with their rows."""
        constrained = []
        for row, index in enumerate(indices):
            if index in constraints:
                constraints[index] = constraints[index].after(self._drafting[index].state.drafts[position])
                constrained.append((row, constraints[index]))
        return constrained


def _accepts(scheduled: ScheduledRequest, position: int) -> bool:
    """Whether the token just sampled is the draft at that position, and the request has room for another."""
    chunk, state, _ = scheduled
    if position >= chunk.drafts:
        return False
    return state.token_ids[-1] == state.drafts[position] and len(state.token_ids) < chunk.request.stop_length
