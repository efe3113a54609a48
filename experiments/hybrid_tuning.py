"""A hybrid search on this machine's CPU, and the simulator's pick among six token budgets on the real engine.

    python experiments/hybrid_tuning.py

It takes about ten minutes on two cores.
"""

import tempfile
from statistics import mean

from harness import print_table

import testbed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOAD = {"model": MODEL, "input_len": "60-140", "output_len": 8}
SLO = "p90_ttft<1500ms,p90_tpot<150ms"
BUDGETS = [16, 32, 64, 128, 256, 2048]
REQUESTS = 100
NEW_SEEDS = [50, 51, 52]
# The budgets are measured in turns, since a shared machine's speed drifts.
ROUNDS, REQUESTS_A_ROUND = 2, 40


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tuning = testbed.tune_config(backend="hybrid", slo=SLO, num_prompts=REQUESTS, out=folder, **LOAD)
        if not (tuning.config and tuning.path):
            raise SystemExit(tuning.reason)
        rate = tuning.summary["request_rate"]
        again = testbed.benchmark(**tuning.config, request_rate=rate, num_prompts=REQUESTS, seed=NEW_SEEDS, out=None)
        met = sum(run.summary["slo_met"] for run in again)
        print(f"Advice: {tuning.summary['values']} at {rate} requests/s. Met on {met} of {len(again)} new seeds.")
        rows = [
            [slo, f"{value_ms:.0f}", ", ".join(f"{run.summary['slos'][index]['value_ms']:.0f}" for run in again)]
            for index, (slo, value_ms) in enumerate(tuning.summary["statistics"].items())
        ]
        print_table(["SLO", "The tuner's last run, ms", "New seeds, ms"], rows)

        study = LOAD | {
            "max_num_batched_tokens": BUDGETS,
            "request_rate": rate,
            "num_prompts": REQUESTS_A_ROUND,
            "out": None,
        }
        simulated = [
            testbed.simulate(profile=tuning.path / "profile.json", seed=seed, **study) for seed in range(ROUNDS)
        ]
    measured = [testbed.benchmark(seed=seed, **study) for seed in range(ROUNDS)]
    predicted_ms, measured_ms = (
        [mean(run.summary["mean_e2el_ms"] for run in own) for own in zip(*rounds, strict=True)]
        for rounds in (simulated, measured)
    )
    rows = [
        [budget, f"{ours:,.0f}", f"{theirs:,.0f}"]
        for budget, ours, theirs in zip(BUDGETS, predicted_ms, measured_ms, strict=True)
    ]
    print_table(["Token budget", "Predicted mean e2e, ms", "Measured, ms"], rows)
    pick = predicted_ms.index(min(predicted_ms))
    print(
        f"The simulator picks {BUDGETS[pick]}, which is {measured_ms[pick] / min(measured_ms) - 1:.1%} behind the best."
    )


if __name__ == "__main__":
    main()
