"""Sets `--preset slo` against vLLM's policy on the real engine, just under and just over its throughput.

    python experiments/slo_preset_real.py AzureLLMInferenceTrace_code.csv

The requests have the lengths of the trace's second half, shrunk to suit a CPU. The two sides take turns.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
from harness import print_table

import testbed
from testbed.results.intervals import t_interval

MODEL, COUNT, SEEDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 120, range(6)
BUDGETS, MARGINS = (128, 96, 64, 48, 32), (0.05, 0.15, 0.25, 0.35, 0.45)
SHARES = (0.9, 1.1)
# On an H100, a limit of 50 ms is about so many lone steps.
STEPS_IN_A_GAP = 8


def shrunk(trace: str, path: Path) -> Path:
    requests = testbed.simulate(trace=trace, trace_part="0.5:1", out=None).requests.sample(COUNT, random_state=0)
    lengths = {"input_tokens": 1 + requests.input_tokens // 12, "output_tokens": 2 + requests.output_tokens // 4}
    pd.DataFrame(lengths).to_csv(path, index=False)
    return path


def boldest(candidates: list[dict[str, Any]], load: dict[str, Any], itl_ms: int) -> tuple[dict[str, Any], float]:
    """The first settings that hold the ITL limit when the engine is full, and their requests/s."""
    for settings in candidates:
        full = testbed.benchmark(**load, **settings, max_concurrency=8).summary
        if full["p99_itl_ms"] <= itl_ms:
            return settings, full["request_throughput"]
    sys.exit(f"None of these holds a p99 ITL of {itl_ms} ms: {candidates}")


def main(trace: Path) -> None:
    load = {"model": MODEL, "trace": trace, "out": None}
    idle = testbed.benchmark(**load, max_concurrency=1).summary
    ttft_ms, itl_ms = round(3 * idle["p99_ttft_ms"]), round(STEPS_IN_A_GAP * idle["median_itl_ms"])
    load["slo"] = f"p99_ttft<{ttft_ms}ms,p99_itl<{itl_ms}ms"
    theirs, most = boldest([{"max_num_batched_tokens": own} for own in BUDGETS], load, itl_ms)
    ours, _ = boldest([{"preset": "slo", "policy_param": {"chunking.margin": own}} for own in MARGINS], load, itl_ms)
    print(f"Under {load['slo']}: {theirs} against {ours}")
    for share in SHARES:
        print(f"\nAt {share:.0%} of vLLM's {most:.1f} requests/s:", flush=True)
        compare(
            {"vLLM": theirs, "`--preset slo`": ours}, load | {"request_rate": share * most, "burstiness": 0.5}, ttft_ms
        )


def compare(sides: dict[str, dict[str, Any]], load: dict[str, Any], ttft_ms: int) -> None:
    rows = {name: [] for name in sides}
    for seed in SEEDS:
        for name in list(sides)[:: (-1) ** seed]:
            run = testbed.benchmark(**load, **sides[name], seed=seed)
            times = run.requests.ttft_ms
            rows[name].append([100 * (times > ttft_ms).mean(), times.max(), run.summary["p99_itl_ms"]])
    tables = list(map(pd.DataFrame, rows.values()))
    changes = [t_interval(list(own)) for _, own in (tables[1] - tables[0]).items()]
    print_table(
        ["", "Over the TTFT limit, %", "Worst TTFT, ms", "p99 ITL, ms"],
        [
            *([name, *(f"{own:,.0f}" for own in side.mean())] for name, side in zip(sides, tables, strict=True)),
            ["Change", *(f"{mean:+,.0f} ± {high - mean:,.0f}" for mean, _, high in changes)],
        ],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(shrunk(sys.argv[1], Path(folder, "lengths.csv")))
