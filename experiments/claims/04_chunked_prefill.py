"""A long prompt stalls decodes, and a token budget holds the stall down for little TTFT."""

from collections.abc import Callable

import numpy as np

from experiments.claims.common import REAL, SEEDS, Estimate, as_trace, curves, per_seed, report, run

LONG, BUDGETS, CAPPED = (1000, [64, 256, 2048], 256) if REAL else (8000, [512, 1024, 2048, 4096, 16384], 2048)
X = "Token budget"
Y = "Largest gap, ms"
OUTPUT = 100 if REAL else 400
rows = []
for seed in SEEDS:
    rng = np.random.default_rng(seed)
    # These come one by one, so that their own prompts stall each other little.
    lengths = rng.integers(LONG // 32, LONG // 8, 3 if REAL else 32)
    decoding = [
        {"time_s": at / len(lengths), "input_tokens": length, "output_tokens": OUTPUT}
        for at, length in enumerate(lengths)
    ]
    trace = as_trace([*decoding, {"time_s": rng.uniform(1.2, 1.3), "input_tokens": LONG, "output_tokens": 1}])
    for result in run(trace=trace, max_num_batched_tokens=BUDGETS):
        figures = {Y: result.requests.max_gap_ns.max() / 1e6, "usual": result.summary["median_itl_ms"]}
        rows.append(
            {
                "seed": seed,
                X: result.config["max_num_batched_tokens"],
                "ttft": result.requests.ttft_ms.iloc[-1],
                **figures,
            }
        )


def figure(of: Callable[..., float]) -> Estimate:
    return per_seed(rows, lambda table: of(table.set_index(X).loc[CAPPED], table.iloc[-1]))


report(
    curves(rows, X, Y, log_x=True),
    (f"Stall by {LONG:,} tokens over the usual gap", "About 10", figure(lambda _, whole: whole[Y] / whole.usual)),
    ("That stall, ms", "", figure(lambda _, whole: whole[Y])),
    (f"Largest gap at a budget of {CAPPED:,}, ms", "Near 50 on an H100", figure(lambda capped, _: capped[Y])),
    ("Its TTFT then, over that of one step", "Little above 1", figure(lambda capped, whole: capped.ttft / whole.ttft)),
)
