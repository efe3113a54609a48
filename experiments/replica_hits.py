"""Prefix-aware routing over two real replicas, beside the simulator's prediction of its hits.

    python experiments/replica_hits.py

The simulator is calibrated on a run of one replica with the share of the cores that each of the two gets.
It takes about four minutes on two cores.
"""

import os
import tempfile
from pathlib import Path

from harness import TESTBED, flags, measure, print_table

import testbed

LOAD = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "input_len": 320, "output_len": 12, "num_blocks": 300}
LOAD |= {"shared_prefix_len": 256, "num_prefixes": 24}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        threads = f"OMP_NUM_THREADS={max(1, len(os.sched_getaffinity(0)) // 2)}"
        measure("env", threads, *TESTBED, "real", *flags(**LOAD, request_rate=2, num_prompts=60, out=folder))
        measure(*TESTBED, "calibrate", "--from", folder, "--out", profile := Path(folder, "profile.json"))
        study = LOAD | {"replicas": 2, "router": "round-robin,prefix-aware", "request_rate": 3, "num_prompts": 200}
        pairs = zip(
            testbed.benchmark(out=None, **study), testbed.simulate(out=None, profile=profile, **study), strict=True
        )
        rows = [
            (real.config["router"], real.summary["cached_tokens"], own.summary["cached_tokens"]) for real, own in pairs
        ]
    print_table(
        ["Router", "Cached tokens", "Simulated", "Error"], [(*own, f"{own[2] / own[1] - 1:+.1%}") for own in rows]
    )
