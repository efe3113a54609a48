"""Whole-process CPU time of `testbed sim` beside AISimulate, taking turns. Both store their results.

python -m venv aisim && aisim/bin/pip install --only-binary :all: aisimulate
python experiments/benchmarks/sim_speed.py aisim/bin/aisimulate mooncake_conversation_trace.jsonl
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from experiments.harness import TESTBED, flags, measure, print_table

REPEATS = 3
ENGINE = flags(model="Llama-3.1-8B", gpu="h100", max_num_batched_tokens=2048, max_num_seqs=256)


def peer_config(traffic: dict[str, Any], replicas: int) -> dict[str, Any]:
    """Returns AISimulate's config. Prefix caching is on by default in both."""
    workers = {
        "parallelism": {"replicas": replicas, "tensor": 1},
        "scheduler": {"max_batched_tokens": 2048, "max_sequences": 256},
    }
    engine = {"mode": "aggregated", "model": "meta-llama/Meta-Llama-3.1-8B", "hardware": "h100_sxm", "backend": "vllm"}
    return {"traffic": traffic, "engine": engine | {"workers": {"aggregated": workers}}}


def poisson(count: int) -> tuple[list[str], dict[str, Any]]:
    traffic = {
        "source": {"type": "synthetic", "input_tokens": 1024, "output_tokens": 256},
        "load": {"type": "poisson", "requests_per_second": 10.0, "seed": 1},
        "stop": {"requests": count},
    }
    return flags(input_len=1024, output_len=256, request_rate=10, num_prompts=count), peer_config(traffic, 1)


def mooncake(trace: Path) -> tuple[list[str], dict[str, Any]]:
    source = {"type": "trace", "format": "mooncake", "paths": [str(trace)]}
    return flags(trace=trace, replicas=8), peer_config({"source": source, "load": {"type": "trace_timestamps"}}, 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("aisimulate", type=Path, help="the peer's executable")
    parser.add_argument("trace", type=Path, help="the Mooncake conversation trace")
    arguments = parser.parse_args()
    loads = {
        "2,000 requests": poisson(2000),
        "60,000 requests": poisson(60_000),
        "Mooncake, 8 replicas": mooncake(arguments.trace.resolve()),
    }
    rows = []
    for name, (our_flags, config) in loads.items():
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            json.dump(config, file)
            file.flush()
            peer = (arguments.aisimulate.absolute(), "predict", "-c", file.name, "--output-dir", "out", "--overwrite")
            turns = [(measure(*TESTBED, "sim", *ENGINE, *our_flags), measure(*peer)) for _ in range(REPEATS)]
        testbed_s, peer_s = (median(usage.cpu_s for usage in side) for side in zip(*turns, strict=True))
        rows.append([name, f"{testbed_s:.2f}", f"{peer_s:.2f}", f"{testbed_s / peer_s:.2f}"])
    print_table(["Load", "testbed, CPU-s", "AISimulate, CPU-s", "Ratio"], rows)


if __name__ == "__main__":
    main()
