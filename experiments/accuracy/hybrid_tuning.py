"""A hybrid search on this machine's CPU, and its advice on new seeds.

    python experiments/accuracy/hybrid_tuning.py

It takes about ten minutes on two cores.
"""

import tempfile

import testbed
from experiments.harness import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOAD = {"model": MODEL, "input_len": "60-140", "output_len": 8}
SLO = "p90_ttft<1500ms,p90_tpot<150ms"
REQUESTS = 100
NEW_SEEDS = [50, 51, 52]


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


if __name__ == "__main__":
    main()
