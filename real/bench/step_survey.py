"""Takes the real engine through a designed set of batch shapes, and records its steps."""

import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from testbed.config.engine import EngineConfig
from testbed.policy.chunking.budget import BudgetChunking
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.plugins.registry import Policies
from testbed.policy.request import Request
from testbed.policy.view import SchedulerView
from testbed.real.engine import Engine
from testbed.real.output_processor import FIXED_LENGTH, RequestState
from testbed.results.steps import StepLog

_MAX_ROUNDS = 8
# No step starts after this.
SURVEY_S = 130
# A lone request finds an engine that has been idle, with its threads asleep.
_PAUSE_S = 0.05
_MAX_PROMPT_TOKENS = 4096
# Lone prompts of up to 2 to this power come first, and the longer ones last.
_NUM_SHORT_PROMPTS = 9


class _SurveyRequest(NamedTuple):
    # The step of its scenario before which it arrives.
    arrival_step: int
    prompt_tokens: int
    output_tokens: int


class _Scenario(NamedTuple):
    """Requests that run on an empty engine, in order of arrival."""

    requests: list[_SurveyRequest]
    # The most tokens of a prompt that one step takes.
    max_chunk_tokens: int


class _FixedChunking(BudgetChunking):
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens

    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        return min(remaining, self._max_tokens)


def survey_steps(
    engine: Engine, seed: int, progress: Callable[[int], None] | None = None, max_rounds: int | None = None
) -> tuple[StepLog, int]:
    """Returns the steps, and the longest context in them. `progress` gets the seconds passed, less those it took."""
    log = StepLog()
    rng = np.random.default_rng(seed)
    max_context = 0
    start_s = time.perf_counter()
    rounds = (_scenarios(engine.config, rng) for _ in range(max_rounds or _MAX_ROUNDS))
    for scenario in chain.from_iterable(rounds):
        lengths = [request.prompt_tokens + request.output_tokens for request in scenario.requests]
        engine.reset(policies=Policies(chunking=_FixedChunking(scenario.max_chunk_tokens)))
        engine.page_in(lengths)
        time.sleep(_PAUSE_S)
        _run_scenario(engine, scenario.requests, rng, log, deadline_ns=round((start_s + SURVEY_S) * 1e9))
        elapsed_s = time.perf_counter() - start_s
        if elapsed_s > SURVEY_S:
            break
        max_context = max(max_context, *lengths)
        if progress:
            progress(round(elapsed_s))
            start_s = time.perf_counter() - elapsed_s
    return log, max_context


def _scenarios(config: EngineConfig, rng: np.random.Generator) -> Iterator[_Scenario]:
    """Yields one round, in which each term of a step's time varies by itself. Lengths are jittered, so rounds differ.

    The cheap and common shapes come first, since a slow device may not get to the end.
    """
    max_prompt = min(config.max_model_len // 2, config.max_prompt_tokens, _MAX_PROMPT_TOKENS)

    def jitter(tokens: float) -> int:
        return max(1, min(max_prompt, round(tokens * rng.uniform(0.8, 1.2))))

    def lone_request(prompt_tokens: int, max_chunk_tokens: int) -> _Scenario:
        return _Scenario([_SurveyRequest(0, jitter(prompt_tokens), 4)], max_chunk_tokens)

    lone_prompts = [lone_request(1 << power, max_prompt) for power in range(1, max(max_prompt, 2).bit_length())]
    yield from lone_prompts[:_NUM_SHORT_PROMPTS]
    # Steps that sample nothing, beside some that do.
    for chunk_tokens in (2, 4, 8, 16, 32, 64):
        yield lone_request(5 * chunk_tokens, chunk_tokens)
    # Prompts of many sizes that join a batch of decodes.
    joining = [_SurveyRequest(3 * index, jitter(16 << (index % 6)), 40 - index) for index in range(18)]
    yield _Scenario(joining, max_prompt)
    # Batches that thin out from their full size to one, over short contexts and over long ones.
    for batch_size, prompt_tokens in ((config.max_num_seqs, 8), (4, 1024), (48, 96), (12, 512)):
        output_lengths = _falling_lengths(min(batch_size, config.max_num_seqs))
        yield _Scenario([_SurveyRequest(0, jitter(prompt_tokens), length) for length in output_lengths], max_prompt)
    yield from lone_prompts[_NUM_SHORT_PROMPTS:]


def _falling_lengths(count: int) -> list[int]:
    """Returns answers' lengths with which a batch shrinks by about the same factor at each step."""
    return [3 + round(24 * (1 - np.log(index + 1) / np.log(count + 1))) for index in range(count)]


def _run_scenario(
    engine: Engine, requests: list[_SurveyRequest], rng: np.random.Generator, log: StepLog, deadline_ns: int
) -> None:
    step = 0
    now_ns = time.perf_counter_ns()
    while now_ns < deadline_ns and (step <= requests[-1].arrival_step or engine.scheduler.has_work):
        for index, (arrival_step, prompt_tokens, output_tokens) in enumerate(requests):
            if arrival_step == step:
                token_ids = rng.integers(engine.model.config.vocab_size, size=prompt_tokens).tolist()
                request = Request(index, prompt_tokens, output_tokens, TokenKeys(token_ids))
                engine.add(RequestState(request, token_ids, FIXED_LENGTH), now_ns)
        if engine.scheduler.has_work:
            plan, end_ns, _ = engine.step(now_ns, time.perf_counter_ns)
            log.add(plan, now_ns, end_ns - now_ns)
            now_ns = end_ns
        step += 1
