"""Prefix caching cuts the TTFT of later turns by up to ten times."""

from experiments.claims.common import REAL, SEEDS, curves, per_seed, report, run

TURNS = 4 if REAL else 8
LENGTHS = {"input_len": "400-600", "turn_len": "30-50", "output_len": 8, "num_prompts": 2 * TURNS}
if not REAL:
    LENGTHS = {"input_len": "1000-3000", "turn_len": "100-300", "output_len": "200-600", "num_prompts": 20 * TURNS}
Y = "TTFT without the cache, over that with it"
rows = []
for seed in SEEDS:
    runs = run(enable_prefix_caching=[False, True], turns=TURNS, max_concurrency=1, seed=seed, **LENGTHS)
    without, cached = (
        result.requests.groupby(result.requests.groupby("session").cumcount() + 1).ttft_ms.mean() for result in runs
    )
    rows += [{"seed": seed, "Turn": turn, Y: ratio} for turn, ratio in (without / cached).items()]

report(
    curves(rows, "Turn", Y),
    *(
        (f"Gain at turn {turn}", "Up to 10", per_seed(rows, lambda table, turn=turn: table[Y].iloc[turn - 1]))
        for turn in (2, TURNS)
    ),
)
