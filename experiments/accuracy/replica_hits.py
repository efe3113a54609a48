"""Prefix-aware routing over two real replicas, beside the simulator's prediction of its hits.

    python experiments/accuracy/replica_hits.py

The simulator is calibrated on a run of one replica with the share of the cores that each of the two gets.
It takes about seven minutes on two cores.
"""

import os
import tempfile
from pathlib import Path

import testbed
from experiments.harness import TESTBED, flags, measure, print_table

LOAD = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "input_len": 320, "output_len": 12, "num_blocks": 300}
LOAD |= {"shared_prefix_len": 256, "num_prefixes": 24}
# At the default, one request more outweighs this prefix, so each choice turns on timing. At the other it does not.
LOAD_TOKENS = (1024, 64)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        threads = f"OMP_NUM_THREADS={max(1, len(os.sched_getaffinity(0)) // 2)}"
        measure("env", threads, *TESTBED, "real", *flags(**LOAD, request_rate=2, num_prompts=60, out=folder))
        measure(*TESTBED, "calibrate", "--from", folder, "--out", profile := Path(folder, "profile.json"))
        study = LOAD | {"replicas": 2, "router": "prefix-aware", "request_rate": 3, "num_prompts": 150, "out": None}
        rows = []
        for weight in LOAD_TOKENS:
            study |= {"policy_param": f"router.load_tokens={weight}", "repeats": 3}
            real, simulated = (
                [run.summary["cached_tokens"] for run in runs]
                for runs in (testbed.benchmark(**study), testbed.simulate(profile=profile, **study))
            )
            errors = ", ".join(f"{hits / truth - 1:+.0%}" for hits, truth in zip(simulated, real, strict=True))
            rows.append(
                (weight, f"{sum(real):,}", f"{sum(simulated):,}", f"{sum(simulated) / sum(real) - 1:+.1%}", errors)
            )
    print_table(["`load_tokens`", "Cached tokens", "Simulated", "Error", "By seed"], rows)
