"""FP8 KV doubles concurrency, and 4-bit weights nearly double the speed of a small batch."""

from experiments.claims.common import SEEDS, curves, estimate, only_simulated, per_seed, report, run

only_simulated()
X = "Requests at once"
Y = "TPOT in 16 bits, over that in 4"
rows = []
concurrency = []
for seed in SEEDS:
    full = run(kv_cache_dtype=["auto", "fp8"], input_len="3000-5000", output_len=256, num_prompts=600, seed=seed)
    concurrency.append(full[1].summary["peak_running"] / full[0].summary["peak_running"])
    for size in (1, 8, 64, 256):
        load = {"input_len": "100-300", "output_len": 128, "num_prompts": size, "seed": seed}
        wide, narrow = (result.summary["median_itl_ms"] for result in run(quantization=["none", "w4a16"], **load))
        rows.append({"seed": seed, X: size, Y: wide / narrow})

report(
    curves(rows, X, Y, log_x=True),
    ("Most requests running with FP8 KV, over that without", "2", estimate(concurrency)),
    ("Gain from 4 bits for one request", "Nearly 2", per_seed(rows, lambda table: table[Y].iloc[0])),
    ("Gain for 256", "Less", per_seed(rows, lambda table: table[Y].iloc[-1])),
)
