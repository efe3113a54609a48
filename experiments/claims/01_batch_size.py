"""Step time is nearly flat in the batch size until compute saturates."""

from experiments.claims.common import REAL, SEEDS, Table, curves, per_seed, report, run

SIZES = (1, 2, 4, 8, 32, 128, 256) if REAL else (1, 4, 16, 64, 128, 256, 512, 768, 1024)
rows = []
for size in SIZES:
    # Short contexts, so that weights and not KV are what a step reads.
    load = {"input_len": "4-12", "output_len": 24, "num_prompts": size, "max_num_batched_tokens": 16384}
    for result in run(seed=list(SEEDS), **load):
        full = result.steps.query("decode_tokens == @size")
        rows.append({"seed": result.config["seed"], "Requests": size, "Step, ms": full.duration_ns.median() / 1e6})


def lone_ms(table: Table) -> float:
    return table["Step, ms"].iloc[0]


def further_ms(table: Table) -> float:
    """Returns the time that one more request adds to a large batch."""
    return (table["Step, ms"].iloc[-1] - table["Step, ms"].iloc[-3]) / (SIZES[-1] - SIZES[-3])


flat = 8 if REAL else 64
report(
    curves(rows, "Requests", "Step, ms", log_x=True),
    (
        f"A step of {flat} over a step of 1",
        "About 1",
        per_seed(rows, lambda table: table.iloc[3, 2] / table.iloc[0, 2]),
    ),
    ("The ridge, in requests", "295 on an H100", per_seed(rows, lambda table: lone_ms(table) / further_ms(table))),
    ("A lone step, ms", "4.5 at its peak bandwidth", per_seed(rows, lone_ms)),
    ("Each further request, ms", "0.015 at its peak FLOP/s", per_seed(rows, further_ms)),
)
