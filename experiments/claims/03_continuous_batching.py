"""Continuous batching beats static batching, the more so the heavier the tail of output lengths."""

from experiments.claims.common import REAL, SEEDS, curves, per_seed, report, run

MEAN, SIZE, COUNT, PROMPT = (24, 8, 48, 16) if REAL else (200, 64, 2000, 256)
SPREADS = (0.1, 1, 2)
X = "CV of output lengths"
Y = "Throughput over static batching's"
rows = []
for spread in SPREADS:
    load = {"input_len": PROMPT, "output_len": f"lognormal:{MEAN}:{spread}:{20 * MEAN}", "num_prompts": COUNT}
    for seed in SEEDS:
        static, continuous = run(scheduler=["static", "fcfs"], max_num_seqs=SIZE, seed=seed, **load)
        rows.append({"seed": seed, X: spread, Y: static.summary["duration"] / continuous.summary["duration"]})

report(
    curves(rows, X, Y),
    *(
        (f"Gain at a CV of {spread}", "Above 1, and rising", per_seed(rows, lambda table, at=at: table[Y].iloc[at]))
        for at, spread in enumerate(SPREADS)
    ),
)
