"""Takes the real engine through a designed set of batch shapes, and records its steps."""

import time
from collections.abc import Callable, Iterator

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

# Requests, each as the step of the scene before which it arrives, its prompt's length and its answer's.
Scene = list[tuple[int, int, int]]
_MAX_ROUNDS = 8
# No step starts after this.
SURVEY_S = 130
# A lone request finds an engine that has been idle, with its threads asleep.
_PAUSE_S = 0.05
_LONGEST_CONTEXT = 4096


class _Pieces(BudgetChunking):
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    def chunk(self, request: Request, remaining: int, view: SchedulerView) -> int:
        return min(remaining, self._tokens)


def _scenes(config: EngineConfig, rng: np.random.Generator) -> Iterator[tuple[Scene, int]]:
    """Each term of a step's time varies by itself somewhere. Lengths are jittered, so rounds differ.

    Each scene comes with the most tokens of a prompt that a step takes.
    """
    longest = min(config.max_model_len // 2, _LONGEST_CONTEXT)

    def about(tokens: float) -> int:
        return max(1, min(longest, round(tokens * rng.uniform(0.8, 1.2))))

    # The cheap and common shapes come first, since a slow device may not get to the end.
    lone = [[(0, about(1 << power), 4)] for power in range(1, max(longest, 2).bit_length())]
    yield from ((scene, longest) for scene in lone[:9])
    # Steps that sample nothing, beside some that do.
    yield from (([(0, about(5 * piece), 4)], piece) for piece in (2, 4, 8, 16, 32, 64))
    # Prompts of many sizes that join a batch of decodes.
    yield [(3 * index, about(16 << index % 6), 40 - index) for index in range(18)], longest
    # Batches that thin out from their full size to one, over short contexts and over long ones.
    for count, prompt in ((config.max_num_seqs, 8), (4, 1024), (48, 96), (12, 512)):
        count = min(count, config.max_num_seqs)
        yield (
            [(0, about(prompt), 3 + round(24 * (1 - np.log(index + 1) / np.log(count + 1)))) for index in range(count)],
            longest,
        )
    yield from ((scene, longest) for scene in lone[9:])


def survey_steps(engine: Engine, seed: int, progress: Callable[[int], None] | None = None) -> tuple[StepLog, int]:
    """Returns the steps, and the longest context in them. `progress` hears the seconds passed, less its own."""
    log, rng, longest = StepLog(), np.random.default_rng(seed), 0
    start_s = time.perf_counter()
    for scene, piece in (own for _ in range(_MAX_ROUNDS) for own in _scenes(engine.config, rng)):
        engine.reset(policies=Policies(chunking=_Pieces(piece)))
        engine.page_in(prompt + answer for _, prompt, answer in scene)
        time.sleep(_PAUSE_S)
        _play(engine, scene, rng, log, round((start_s + SURVEY_S) * 1e9))
        if time.perf_counter() - start_s > SURVEY_S:
            break
        longest = max(longest, *(prompt + answer for _, prompt, answer in scene))
        if progress:
            progress(round(passed_s := time.perf_counter() - start_s))
            start_s = time.perf_counter() - passed_s
    return log, longest


def _play(engine: Engine, scene: Scene, rng: np.random.Generator, log: StepLog, deadline_ns: int) -> None:
    step, now_ns = 0, time.perf_counter_ns()
    while now_ns < deadline_ns and (step <= scene[-1][0] or engine.scheduler.has_work):
        for index, (arrival, prompt, answer) in enumerate(scene):
            if arrival == step:
                token_ids = rng.integers(engine.model.config.vocab_size, size=prompt).tolist()
                engine.add(
                    RequestState(Request(index, prompt, answer, TokenKeys(token_ids)), token_ids, FIXED_LENGTH), now_ns
                )
        if engine.scheduler.has_work:
            plan, end_ns, _ = engine.step(now_ns, time.perf_counter_ns)
            log.add(plan, now_ns, end_ns - now_ns)
            now_ns = end_ns
        step += 1
