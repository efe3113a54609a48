"""Calibrates on this machine, then predicts the real engine on loads that calibration has not seen.

    python experiments/cpu_calibration.py

Each load is measured once before calibrating and once after, on the same requests, since a shared machine's
speed drifts. It takes about nine minutes on two cores.
"""

import tempfile
import time
from pathlib import Path

from harness import TESTBED, errors_and_spreads, measure, print_table

import testbed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTHS = {"input_len": 200, "output_len": 24}
SHARES = (0.1, 0.4, 0.6, 0.8)
SECONDS_PER_RUN = 35
FIGURES = ("mean_tpot_ms", "mean_ttft_ms", "output_throughput")


def main() -> None:
    study = {"model": MODEL, "out": None, **LENGTHS}
    capacity = testbed.benchmark(num_prompts=100, **study).summary["request_throughput"]
    loads = [
        study | {"request_rate": share * capacity, "num_prompts": round(share * capacity * SECONDS_PER_RUN)}
        for share in SHARES
    ]
    rounds = [[testbed.benchmark(**load).summary for load in loads]]
    with tempfile.TemporaryDirectory() as folder:
        profile, start_s = Path(folder) / "profile.json", time.monotonic()
        print(measure(*TESTBED, "calibrate", "--model", MODEL, "--out", profile).output)
        print(f"Calibrating took {time.monotonic() - start_s:.0f} s.")
        predictions = [testbed.simulate(profile=profile, **load).summary for load in loads]
    rounds.append([testbed.benchmark(**load).summary for load in loads])
    rows = [
        [f"{share:.0%}", *errors_and_spreads(predicted, measured, FIGURES)]
        for share, predicted, *measured in zip(SHARES, predictions, *rounds, strict=True)
    ]
    print(f"Capacity is {capacity:.1f} requests/s. Each cell is the error, and the spread between the two real runs.")
    print_table(["Load", *FIGURES], rows)


if __name__ == "__main__":
    main()
