"""Speculation cuts latency two or three times, and stops paying at high load."""

from pathlib import Path

import numpy as np

from experiments.claims.common import REAL, SEEDS, SMALL_MODEL, Table, curves, estimate, per_seed, report, run

DRAFTS = 4
X = "Requests at once"
Y = "TPOT without drafts, over that with them"
if REAL:
    SIZES = (1, 4, 16)
    config = {"method": "draft_model", "model": SMALL_MODEL}
    LOAD = {"model": SMALL_MODEL.replace("135M", "360M"), "input_len": 64, "output_len": 48}
    LOAD["prompt_text"] = Path(__file__).parents[2] / "LICENSE"
else:
    SIZES = (1, 16, 64, 128, 256, 512)
    config = {"acceptance_rate": 0.8, "draft_cost": 0.1}
    LOAD = {"input_len": 128, "output_len": "200-400"}
rows = []
yields = []
for size in SIZES:
    load = LOAD | {
        "max_concurrency": size,
        "num_prompts": max(size, 3) if REAL else max(2 * size, 20),
        "seed": list(SEEDS),
    }
    drafted = run(speculative_config=config | {"num_speculative_tokens": DRAFTS}, **load)
    for seed, plain, result in zip(SEEDS, run(**load), drafted, strict=True):
        rows.append({"seed": seed, X: size, Y: plain.summary["mean_tpot_ms"] / result.summary["mean_tpot_ms"]})
for result in drafted:
    alpha = result.summary["draft_odds"]["accepted"][0] if REAL else 0.8
    yields.append(result.summary["mean_accepted_length"] / ((1 - alpha ** (DRAFTS + 1)) / (1 - alpha)))


def break_even(table: Table) -> float:
    return np.exp(np.interp(-1, -table[Y], np.log(table[X])))


report(
    curves(rows, X, Y, log_x=True).add_hline(1, line_dash="dot", line_width=1, opacity=1),
    ("Tokens a round, over (1 - a^5) / (1 - a)", "1", estimate(yields)),
    ("Gain for one request", "2 to 3 at a = 0.8", per_seed(rows, lambda table: table[Y].iloc[0])),
    (f"Gain for {SIZES[-1]}", "Under 1", per_seed(rows, lambda table: table[Y].iloc[-1])),
    *([] if REAL else [("Requests at which it stops paying", "Many", per_seed(rows, break_even))]),
)
