"""Calibrates on this machine, and predicts the real engine on loads that calibration has not seen.

    python experiments/cpu_calibration.py

It takes about nine minutes on two cores.
"""

from turns import calibrate_and_check

import testbed

ENGINE = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
LENGTHS = {"input_len": 200, "output_len": 24}
SHARES = (0.1, 0.4, 0.6, 0.8)

if __name__ == "__main__":
    capacity = testbed.benchmark(num_prompts=60, out=None, **ENGINE, **LENGTHS).summary["request_throughput"]
    print(f"Capacity is {capacity:.1f} requests/s.")
    rates = {f"{share:.0%}": share * capacity for share in SHARES}
    loads = {
        name: LENGTHS | {"request_rate": own, "num_prompts": max(4, round(14 * own))} for name, own in rates.items()
    }
    calibrate_and_check({}, ENGINE, loads, turns=5)
