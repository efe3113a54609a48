"""A simulated engine on the wall clock, for `testbed serve --simulate`. Its tokens are drawn from a short list."""

import logging
import math
import random
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from testbed.config.distributions import parse_lengths
from testbed.config.groups.load import DEFAULT_OUTPUT_LEN
from testbed.config.settings import Settings
from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.cost.overheads import with_overheads
from testbed.cost.pricing import price
from testbed.policy.context import PolicyContext
from testbed.policy.core.output import ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.plugins.registry import PolicySpecs
from testbed.policy.predictor import Predictor
from testbed.policy.request import NEVER, Request
from testbed.serving.answers import SiblingRequests
from testbed.serving.outputs import Logprob
from testbed.serving.params import SamplingParams
from testbed.serving.server.engine.messages import EngineCoreReady
from testbed.sim.drafts import Acceptance, Drafting
from testbed.sim.engines import Pipeline
from testbed.workload.draws import Stream, draw, generator

# Up to this far behind, it catches up. Beyond that it would send a burst, so it starts afresh.
_MAX_LAG_NS = 50 * NS_PER_MS
_WARNINGS_APART_NS = 60 * NS_PER_S
_log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Filler:
    request: Request
    token_ids: list[int]
    params: SamplingParams
    chance: random.Random
    # The length at which the model would have ended it.
    natural_length: int
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    stop_reason: int | str | None = None


class PacedEngine:
    """Steps follow each other on the cost model's own timeline, so a sleep that overshoots does not add up."""

    alarms: Sequence[int] = ()

    def __init__(self, settings: Settings, vocab_size: int, filler_ids: Sequence[int], end_id: int) -> None:
        """`end_id` is the end-of-sequence token. Raises `InputError`."""
        self._settings, self._filler_ids, self._end_id = settings, filler_ids, end_id
        self._choices = choices = PolicySpecs.without_oracles(settings)
        drafting = Drafting.of(settings)
        self._pricing = pricing = price(settings, None, choices.chunk_by_default, drafting.proposer)
        self._cost = with_overheads(pricing, settings, drafting.cost)
        self._chance, self._lengths = random.Random(settings.seed), generator(settings.seed, Stream.OUTPUT)
        self._spread = parse_lengths(str(settings.output_len or DEFAULT_OUTPUT_LEN))
        device = f"{pricing.hardware['count']} x {pricing.hardware['device']}".removeprefix("1 x ")
        self.ready = EngineCoreReady(
            pricing.config,
            pricing.gpu_memory_utilization,
            vocab_size,
            device,
            None,
            choices.read_priority,
            pricing.warnings,
        )
        self._pipeline = Pipeline(self._cost, pricing.config.pipeline_parallel_size)
        self._answers: dict[Request, Filler] = {}
        # Of each step in flight: when it ends, and who samples.
        self._in_flight: deque[tuple[int, list[Request]]] = deque()
        self._turn_ns = self._warned_ns = 0
        self.tally: Counter[str] = Counter()
        self._acceptance = Acceptance(drafting, f"drafts {settings.seed}", self.tally)
        self.reset_prefix_cache()

    def front_end_ns(self, prompt_tokens: int) -> int:
        return self._cost.front_end_ns(prompt_tokens)

    def add(self, family: SiblingRequests, params: SamplingParams, now_ns: int) -> list[Filler]:
        if not self.scheduler.has_work:
            self._turn_ns = max(self._turn_ns, now_ns)
        answers = []
        for index, (request, token_ids) in enumerate(family):
            seed = hash(tuple(token_ids)) if params.is_greedy else params.seed
            chance = self._chance if seed is None else random.Random(seed + index)
            answers.append(Filler(request, token_ids, params, chance, len(token_ids) + self._length(params)))
            self._answers[request] = answers[-1]
            self.scheduler.add(request, now_ns)
        return answers

    def abort(self, request: Request, now_ns: int) -> None:
        self.scheduler.abort(request, now_ns)
        del self._answers[request]

    def step(self) -> tuple[SchedulerOutput, int, Iterable[Request]]:
        scheduler = self.scheduler
        while plan := scheduler.next_plan(self._turn_ns):
            sampling = [chunk.request for chunk in scheduler.batch(plan) if chunk.samples]
            self._in_flight.append((self._pipeline.enter([plan], self._turn_ns)[1], sampling))
        plan, (end_ns, sampling) = scheduler.in_flight[0], self._in_flight.popleft()
        accepted = dict(self._acceptance.outcome(plan).accepted) if self._pricing.config.draft_tokens else {}
        stopped = {own for own in sampling if not own.finish_reason and self._extend(own, accepted)}
        end_ns = self._turn_ns = self._wait(end_ns)
        for request in scheduler.update_from_output(plan, ModelRunnerOutput(stopped, accepted), end_ns):
            del self._answers[request]
        return plan, end_ns, sampling

    def reset_prefix_cache(self) -> None:
        config = self._pricing.config
        predictor = Predictor(self._pricing.cost.step_ns, config.kv_groups.window)
        self.scheduler = Scheduler(
            config, self._choices.for_engine(PolicyContext(config, predictor, self._settings.seed))
        )

    def sleep(self) -> None:
        self.reset_prefix_cache()

    def wake_up(self) -> None:
        """It has no weights to move."""

    def _length(self, params: SamplingParams) -> int:
        if params.ignore_eos or (params.max_tokens and not self._settings.output_len):
            return NEVER
        return max(params.min_tokens + 1, int(draw(self._spread, self._lengths, 1)[0]))

    def _extend(self, request: Request, accepted: dict[Request, int]) -> bool:
        """Returns whether a token ends it. Drafts that were accepted after that one no longer count."""
        for kept in range(accepted.get(request, 0) + 1):
            if self._sample(self._answers[request]):
                if request in accepted:
                    accepted[request] = kept
                return True
        return False

    def _sample(self, answer: Filler) -> bool:
        """Returns whether the token ends it."""
        params, ends = answer.params, len(answer.token_ids) + 1 >= answer.natural_length
        answer.token_ids.append(token := self._end_id if ends else answer.chance.choice(self._filler_ids))
        if params.logprobs is not None:
            tied = [token, *[own for own in self._filler_ids if own != token][: max(0, params.logprobs - 1)]]
            even = -math.log(len(self._filler_ids))
            answer.logprobs.append({own: Logprob(even, rank) for rank, own in enumerate(tied, 1)})
        if token in params.stop_token_ids and len(answer.token_ids) > answer.request.prompt_tokens + params.min_tokens:
            answer.stop_reason = token
        return ends or answer.stop_reason is not None

    def _wait(self, end_ns: int) -> int:
        if (lag_ns := (now_ns := time.monotonic_ns()) - end_ns) < _MAX_LAG_NS:
            time.sleep(max(0, -lag_ns) / NS_PER_S)
            return max(end_ns, self._turn_ns)
        if now_ns > self._warned_ns + _WARNINGS_APART_NS:
            self._warned_ns = now_ns
            _log.warning("Warning: This machine fell %.0f ms behind the simulated pace.", lag_ns / NS_PER_MS)
        return now_ns
