"""Step time is nearly flat in the batch size until compute saturates."""

from experiments.claims.common import REAL, SEEDS, Table, curves, per_seed, report, run

SIZES = (1, 2, 4, 8, 32, 128, 256) if REAL else (1, 4, 16, 64, 128, 256, 512, 768, 1024)
rows = []
for size in SIZES:
    # Short contexts, so that weights and not KV are what a step reads.
    load = {"input_len": "4-12", "output_len": 24, "num_prompts": size, "max_num_batched_tokens": 16384}
    for own in run(seed=list(SEEDS), **load):
        full = own.steps.query("decode_tokens == @size")
        rows.append({"seed": own.config["seed"], "Requests": size, "Step, ms": full.duration_ns.median() / 1e6})


def lone_ms(own: Table) -> float:
    return own["Step, ms"].iloc[0]


def further_ms(own: Table) -> float:
    """What one more request adds to a large batch."""
    return (own["Step, ms"].iloc[-1] - own["Step, ms"].iloc[-3]) / (SIZES[-1] - SIZES[-3])


flat = 8 if REAL else 64
report(
    curves(rows, "Requests", "Step, ms", log_x=True),
    (f"A step of {flat} over a step of 1", "About 1", per_seed(rows, lambda own: own.iloc[3, 2] / own.iloc[0, 2])),
    ("The ridge, in requests", "295 on an H100", per_seed(rows, lambda own: lone_ms(own) / further_ms(own))),
    ("A lone step, ms", "4.5 at its peak bandwidth", per_seed(rows, lone_ms)),
    ("Each further request, ms", "0.015 at its peak FLOP/s", per_seed(rows, further_ms)),
)
