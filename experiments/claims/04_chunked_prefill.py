"""A long prompt stalls decodes, and a token budget holds the stall down for little TTFT."""

from collections.abc import Callable

import numpy as np

from experiments.claims.common import REAL, SEEDS, Estimate, as_trace, curves, per_seed, report, run

LONG, BUDGETS, CAPPED = (1000, [64, 256, 2048], 256) if REAL else (8000, [512, 1024, 2048, 4096, 16384], 2048)
X, Y, OUTPUT = "Token budget", "Largest gap, ms", 100 if REAL else 400
rows = []
for seed in SEEDS:
    rng = np.random.default_rng(seed)
    # These come one by one, so that their own prompts stall each other little.
    lengths = rng.integers(LONG // 32, LONG // 8, 3 if REAL else 32)
    decoding = [
        {"time_s": at / len(lengths), "input_tokens": own, "output_tokens": OUTPUT} for at, own in enumerate(lengths)
    ]
    trace = as_trace([*decoding, {"time_s": rng.uniform(1.2, 1.3), "input_tokens": LONG, "output_tokens": 1}])
    for own in run(trace=trace, max_num_batched_tokens=BUDGETS):
        figures = {Y: own.requests.max_gap_ns.max() / 1e6, "usual": own.summary["median_itl_ms"]}
        rows.append(
            {"seed": seed, X: own.config["max_num_batched_tokens"], "ttft": own.requests.ttft_ms.iloc[-1], **figures}
        )


def figure(of: Callable[..., float]) -> Estimate:
    return per_seed(rows, lambda own: of(own.set_index(X).loc[CAPPED], own.iloc[-1]))


report(
    curves(rows, X, Y, log_x=True),
    (f"Stall by {LONG:,} tokens over the usual gap", "About 10", figure(lambda _, whole: whole[Y] / whole.usual)),
    ("That stall, ms", "", figure(lambda _, whole: whole[Y])),
    (f"Largest gap at a budget of {CAPPED:,}, ms", "Near 50 on an H100", figure(lambda capped, _: capped[Y])),
    ("Its TTFT then, over that of one step", "Little above 1", figure(lambda capped, whole: capped.ttft / whole.ttft)),
)
