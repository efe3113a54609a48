"""Parallel sampling saves KV memory by sharing the prompt."""

from bisect import bisect_left

import numpy as np

import testbed
from experiments.claims.common import REAL, SEEDS, SMALL, as_trace, curves, per_seed, report, run

Y, OUTPUT, BLOCK = "KV memory saved, %", 32 if REAL else 256, 16


def simulated(prompt: int, n: int) -> list[int]:
    """The simulator has no `n`, but the answers are requests with one prompt. The most blocks, shared and not."""
    request = {"input_tokens": prompt, "output_tokens": OUTPUT}
    trace = as_trace([request | {"time_s": 0, "hash_ids": list(range(-(-prompt // BLOCK)))}] * n)
    return [own.steps.used_blocks.max() for own in run(trace=trace, enable_prefix_caching=[True, False])]


def measured(prompt: int, n: int) -> list[int]:
    """The smallest pool in which nothing is preempted, and the blocks of so many requests by themselves."""
    each, params = -(-(prompt + OUTPUT) // BLOCK), testbed.SamplingParams(n=n, max_tokens=OUTPUT, ignore_eos=True)

    def fits(blocks: int) -> bool:
        llm = testbed.LLM(SMALL, num_blocks=blocks, max_model_len=prompt + OUTPUT, enable_prefix_caching=False)
        return not llm.generate({"prompt_token_ids": list(range(prompt))}, params)[0].num_preemptions

    return [bisect_left(range(n * each + 1), True, each, key=fits), n * each]


rows = []
for seed in SEEDS:
    prompt = int(np.random.default_rng(seed).integers(3 * OUTPUT, 5 * OUTPUT))
    for n in (2, 4, 8):
        shared, apart = (measured if REAL else simulated)(prompt, n)
        arithmetic = 100 * (1 - 1 / n) * prompt / (prompt + OUTPUT)
        rows.append({"seed": seed, "Answers": n, Y: 100 * (1 - shared / apart), "arithmetic": arithmetic})

claim = f"{per_seed(rows, lambda own: own.arithmetic.iloc[1]).mean:.0f}, the prompt's share of three answers"
report(
    curves(rows, "Answers", Y),
    ("Saved with 4 answers a fourth as long as their prompt, %", claim, per_seed(rows, lambda own: own[Y].iloc[1])),
)
