"""Aims 2 to 4: the time of whole steps, beside the card's measured limits and beside bfloat16's."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import cache
from itertools import pairwise
from statistics import median

import numpy as np

from experiments.benchmarks.step_overhead import DECODES, overheads_us
from experiments.gpu.target import Target, with_budget
from testbed.policy.kv_cache.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.models.config import ModelConfig
from testbed.real.output_processor import FIXED_LENGTH, RequestState
from testbed.real.worker.weight_offloader import total_bytes

PROMPT_TOKENS = 2048
# Under async scheduling the first steps fill the pipeline, and the last one drains it.
_EDGE_STEPS = 2


def start_up(target: Target) -> None:
    """Loads the shared engine, so that its start has a time limit and a time of its own."""
    config = target.backend.config
    print(
        f"The engine has a token budget of {config.max_num_batched_tokens:,}, up to {config.max_num_seqs} sequences, "
        f"no prefix cache and {config.num_blocks:,} blocks. This part's time is that of its start, with every trial."
    )


def beside_limits(target: Target) -> None:
    engine = target.backend.engine
    lone_s = _plain_step_s(_lone_step_s, target)
    reading_s = total_bytes(engine.model.weights.read_each_step) / target.copy_bytes_per_s
    target.findings.add_ratios("lone_step", [lone_s / reading_s])
    print(
        f"A step of one request takes {1e3 * lone_s:.2f} ms. Reading the weights takes {1e3 * reading_s:.2f} ms "
        f"at the {target.copy_bytes_per_s / 1e9:,.0f} GB/s of a copy.\n"
    )
    tokens = PROMPT_TOKENS // target.shrink
    prompt_s = _plain_step_s(_prompt_step_s, target)
    flops_per_s = prompt_flops(engine.model.config, tokens) / prompt_s
    target.findings.add_ratios("prompt_step", [flops_per_s / target.product_flops_per_s])
    print(
        f"A step of {tokens:,} prompt tokens takes {1e3 * prompt_s:.2f} ms. Its products and its causal attention run "
        f"at {flops_per_s / 1e12:.3g} TFLOP/s, and one large product at {target.product_flops_per_s / 1e12:.3g}."
    )


def fp8_prefill(target: Target) -> None:
    _beside_bfloat16(target, "fp8", "fp8_prefill", _prompt_step_s, "a prompt")


def four_bit_decode(target: Target) -> None:
    _beside_bfloat16(target, "w4a16", "4_bit_decode", _lone_step_s, "one request")


def host_time(target: Target) -> None:
    decodes = DECODES // target.shrink
    steady_us = median(overheads_us(target.backend.engine, FIXED_LENGTH, decodes))
    turnover_us = median(overheads_us(target.backend.engine, FIXED_LENGTH, decodes, turnover=True))
    print(
        f"At {decodes} decodes the host takes {steady_us:.0f} µs a step{target.beside_aim('500', steady_us <= 500)}, "
        f"and {turnover_us:.0f} if one request ends and another starts in each."
    )


def prompt_flops(config: ModelConfig, tokens: int) -> int:
    """Returns the arithmetic that one prompt needs of a dense model. The head sees only its last token."""
    flops = 2 * config.hidden_size * config.vocab_size
    for attention in config.attention:
        weights = 3 * config.hidden_size * config.intermediate_size
        for matrix in attention.matrices().values():
            weights += matrix.inputs * sum(matrix.outputs_by_projection.values())
        pairs = tokens * (tokens + 1) // 2
        flops += 2 * tokens * weights + 4 * pairs * attention.num_heads * attention.mixer.head_dim
    return flops


def _beside_bfloat16(
    target: Target, weight_format: str, aim: str, step_s: Callable[[Engine, Target], float], label: str
) -> None:
    plain_s = _plain_step_s(step_s, target)
    with closing(target.load(f"The model in {weight_format}", target.small_settings(weight_format))) as backend:
        own_s = step_s(backend.engine, target)
    target.findings.add_ratios(aim, [plain_s / own_s])
    print(f"A step of {label} takes {1e3 * own_s:.2f} ms in {weight_format}, and {1e3 * plain_s:.2f} ms unquantised.")


@cache
def _plain_step_s(step_s: Callable[[Engine, Target], float], target: Target) -> float:
    return step_s(target.backend.engine, target)


def _lone_step_s(engine: Engine, target: Target) -> float:
    return _median_step_s(engine, requests=1, prompt_tokens=32, output_tokens=160 // target.shrink, step_tokens=1)


def _prompt_step_s(engine: Engine, target: Target) -> float:
    tokens = PROMPT_TOKENS // target.shrink
    with with_budget(engine, tokens):
        return _median_step_s(engine, requests=12, prompt_tokens=tokens, output_tokens=1, step_tokens=tokens)


def _median_step_s(engine: Engine, requests: int, prompt_tokens: int, output_tokens: int, step_tokens: int) -> float:
    """Serves the requests, and returns the median time from the end of a step to that of the next, host included."""
    rng = np.random.default_rng(0)
    engine.reset()
    for index in range(requests):
        tokens = rng.integers(engine.model.config.vocab_size, size=prompt_tokens).tolist()
        engine.add(RequestState(Request(index, len(tokens), output_tokens, TokenKeys(tokens)), tokens, FIXED_LENGTH), 0)
    steps = []
    with engine.serving():
        while engine.scheduler.has_work:
            plan, end_ns, _ = engine.step(time.perf_counter_ns(), time.perf_counter_ns)
            steps.append((plan.tokens, end_ns))
    sizes, ends_ns = zip(*steps[_EDGE_STEPS:-_EDGE_STEPS], strict=True)
    if set(sizes) != {step_tokens}:
        raise RuntimeError(f"The steps should have {step_tokens} tokens each, but had {sizes}.")
    return median(later - earlier for earlier, later in pairwise(ends_ns)) / 1e9
