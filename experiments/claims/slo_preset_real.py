"""Sets `--preset slo` against vLLM's policy on the real engine, in the burst that limits the Azure code trace.

    python experiments/claims/slo_preset_real.py AzureLLMInferenceTrace_code.csv [cuda]

On a GPU it is the simulated study as it stands, on random weights. On a CPU the model and the lengths are smaller, and
the limits and the rate are scaled to the machine. The two sides take turns.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

import testbed
from experiments.harness import print_table
from testbed.results.metrics.intervals import t_interval

Values = dict[str, Any]
# From `slo_preset.py`: the tuned baseline, the limits, and a fifth more than the baseline's capacity.
BASELINE = {"max_num_batched_tokens": 1536}
TTFT_MS = 703
ITL_MS = 50
RATE = 1.2 * 1.16
# The second half begins with its worst burst.
COUNT = 116
BUDGETS = (128, 96, 64, 48, 32)
MARGINS = (0.05, 0.15, 0.25, 0.35, 0.45)
# On an H100, a limit of 50 ms is about so many lone steps.
STEPS_IN_A_GAP = 8


def burst_of(trace: str) -> pd.DataFrame:
    requests = testbed.simulate(trace=trace, trace_part="0.5:1", request_rate=RATE, out=None).requests[:COUNT]
    return requests[["input_tokens", "output_tokens"]].assign(arrival_s=requests.due_ns / 1e9)


def first_that_holds(candidates: list[Values], load: Values, itl_ms: int) -> tuple[Values, float]:
    """Returns the first settings that hold the ITL limit under `load`, and their requests/s."""
    for settings in candidates:
        summary = testbed.benchmark(**load, **settings).summary
        if summary["p99_itl_ms"] <= itl_ms:
            return settings, summary["request_throughput"]
    sys.exit(f"None of these holds a p99 ITL of {itl_ms} ms: {candidates}")


def on_a_gpu(burst: pd.DataFrame, path: Path, device: str) -> None:
    burst.to_csv(path, index=False)
    load = {"model": "meta-llama/Llama-3.1-8B", "load_format": "dummy", "device": device, "trace": path, "out": None}
    compare(BASELINE, {"preset": "slo"}, load, TTFT_MS, ITL_MS, rounds=2)


def on_a_cpu(burst: pd.DataFrame, path: Path) -> None:
    burst.to_csv(path, index=False)
    simulated = testbed.simulate(trace=path, **BASELINE, request_rate="inf", out=None).summary["request_throughput"]
    burst = burst.assign(input_tokens=1 + burst.input_tokens // 12, output_tokens=2 + burst.output_tokens // 4)
    burst.to_csv(path, index=False)
    load = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "device": "cpu", "trace": path, "out": None}
    idle = testbed.benchmark(**load, request_rate="inf", max_concurrency=1).summary
    ttft_ms = round(3 * idle["p99_ttft_ms"])
    itl_ms = round(STEPS_IN_A_GAP * idle["median_itl_ms"])
    full = load | {"request_rate": "inf", "max_concurrency": 8}
    vllm, measured = first_that_holds([{"max_num_batched_tokens": budget} for budget in BUDGETS], full, itl_ms)
    burst.assign(arrival_s=burst.arrival_s * simulated / measured).to_csv(path, index=False)
    presets = [{"preset": "slo", "policy_param": {"chunking.margin": margin}} for margin in MARGINS]
    preset, _ = first_that_holds(presets, load | {"slo": f"p99_ttft<{ttft_ms}ms,p99_itl<{itl_ms}ms"}, itl_ms)
    compare(vllm, preset, load, ttft_ms, itl_ms, rounds=6)


def compare(vllm: Values, preset: Values, load: Values, ttft_ms: int, itl_ms: int, rounds: int) -> None:
    def figures(settings: Values, slo: list[str]) -> list[float]:
        run = testbed.benchmark(**load, **settings, slo=slo)
        times = run.requests.ttft_ms
        row = [(times > ttft_ms).sum(), times.max(), run.summary["p99_itl_ms"], run.requests.max_gap_ns.max() / 1e6]
        print(f"{settings} under {slo}:", *(f"{value:,.0f}" for value in row), flush=True)
        return row

    slo = [f"p99_ttft<{ttft_ms}ms", f"p99_itl<{itl_ms}ms"]
    turns = []
    for _ in range(rounds):
        baseline = figures(vllm, slo)
        turns.append((baseline, figures(preset, [*slo, f"max_ttft<{2 * baseline[1]:.0f}ms"])))
    tables = [pd.DataFrame(side) for side in zip(*turns, strict=True)]
    changes = [t_interval(list(differences)) for _, differences in (tables[1] - tables[0]).items()]
    means = [[f"{value:,.0f}" for value in side.mean()] for side in tables]
    print_table(
        ["", f"Late, of {COUNT}", "Worst TTFT, ms", "p99 ITL, ms", "Worst gap, ms"],
        [
            ["vLLM", *means[0]],
            ["The preset", *means[1]],
            ["Change", *(f"{mean:+,.0f} ± {high - mean:,.0f}" for mean, _, high in changes)],
        ],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        burst_path = Path(folder, "burst.csv")
        if sys.argv[2:] in ([], ["cpu"]):
            on_a_cpu(burst_of(sys.argv[1]), burst_path)
        else:
            on_a_gpu(burst_of(sys.argv[1]), burst_path, sys.argv[2])
