"""Parallel sampling saves KV memory by sharing the prompt."""

from bisect import bisect_left

import numpy as np

import testbed
from experiments.claims.common import REAL, SEEDS, SMALL_MODEL, as_trace, curves, per_seed, report, run

Y = "KV memory saved, %"
OUTPUT = 32 if REAL else 256
BLOCK = 16


def simulated(prompt: int, n: int) -> list[int]:
    """Returns the peak blocks with sharing and without. The simulator has no `n`, so the answers are requests."""
    request = {"input_tokens": prompt, "output_tokens": OUTPUT}
    trace = as_trace([request | {"time_s": 0, "hash_ids": list(range(-(-prompt // BLOCK)))}] * n)
    return [
        result.steps.used_blocks.max()
        for result in run(trace=trace, block_size=BLOCK, enable_prefix_caching=[True, False])
    ]


def measured(prompt: int, n: int) -> list[int]:
    """Returns the smallest pool in which nothing is preempted, and the blocks of `n` separate requests."""
    each = -(-(prompt + OUTPUT) // BLOCK)
    params = testbed.SamplingParams(n=n, max_tokens=OUTPUT, ignore_eos=True)

    def fits(blocks: int) -> bool:
        llm = testbed.LLM(SMALL_MODEL, num_blocks=blocks, max_model_len=prompt + OUTPUT, enable_prefix_caching=False)
        return not llm.generate({"prompt_token_ids": list(range(prompt))}, params)[0].num_preemptions

    return [bisect_left(range(n * each + 1), True, each, key=fits), n * each]


rows = []
for seed in SEEDS:
    prompt = int(np.random.default_rng(seed).integers(3 * OUTPUT, 5 * OUTPUT))
    for n in (2, 4, 8):
        shared, apart = (measured if REAL else simulated)(prompt, n)
        arithmetic = 100 * (1 - 1 / n) * prompt / (prompt + OUTPUT)
        rows.append({"seed": seed, "Answers": n, Y: 100 * (1 - shared / apart), "arithmetic": arithmetic})

claim = f"{per_seed(rows, lambda table: table.arithmetic.iloc[1]).mean:.0f}, the prompt's share of three answers"
report(
    curves(rows, "Answers", Y),
    ("Saved with 4 answers a fourth as long as their prompt, %", claim, per_seed(rows, lambda table: table[Y].iloc[1])),
)
