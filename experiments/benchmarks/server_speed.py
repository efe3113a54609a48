"""The load generator at its limit, what HTTP costs the server, and the generator beside `vllm bench serve`.

    python experiments/benchmarks/server_speed.py [--vllm PYTHON]

It needs two cores, and takes about six minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean

import testbed
from experiments.harness import PEERS, flags, listening, print_table, serving, vllm_environment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIMULATED = ("--simulate", "--tokenizer", MODEL)
MEANS = ("mean_ttft_ms", "mean_tpot_ms", "mean_itl_ms", "mean_e2el_ms")
CORES = sorted(os.sched_getaffinity(0))
ROUNDS = 5


@contextmanager
def on_core(index: int) -> Iterator[None]:
    """Pins this process to one core. Threads and processes that start meanwhile stay there."""
    os.sched_setaffinity(0, {CORES[index]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


def generator() -> None:
    rows = []
    with on_core(1), listening(sys.executable, PEERS / "bare_server.py") as (url, _), on_core(0):
        for rate in (210, 300):
            began_s = time.process_time()
            load = {"request_rate": rate, "duration": "30s", "input_len": 256, "output_len": 50}
            run = testbed.benchmark(url=url, model=MODEL, out=None, **load)
            summary = run.summary
            busy_s = time.process_time() - began_s
            # Tokens that came in one chunk have gaps of 0, and so have the few chunks that came in one read.
            chunks = summary["completed"] + run.gaps["count"][run.gaps.gap_ns > 0].sum()
            rates = (f"{count / summary['duration']:,.0f}" for count in (summary["completed"], chunks))
            rows.append([*rates, f"{summary['p99_lateness_ms']:.1f}", f"{busy_s / summary['duration']:.0%}"])
    print_table(["Requests/s", "Chunks/s", "p99 lateness, ms", "Of one core"], rows)


def http_against_offline() -> None:
    load = {"model": MODEL, "input_len": 256, "output_len": 64, "num_prompts": 32, "out": None}
    with serving(MODEL) as (url, _):
        ways = {"url": url, "num_warmups": 0}, {}
        rounds = [
            [testbed.benchmark(**load, **way).summary["output_throughput"] for way in ways] for _ in range(ROUNDS)
        ]
    served, offline = map(mean, zip(*rounds, strict=True))
    print_table(
        ["Over HTTP, tokens/s", "Offline", "Ratio"], [[f"{served:.0f}", f"{offline:.0f}", f"{served / offline:.2f}"]]
    )


def against_vllm_bench(python: str) -> None:
    """Measures one server with both load generators. Their arrivals differ, so each sends enough for a stable mean."""
    load = {"request_rate": 15, "num_prompts": 1000}
    with serving(*SIMULATED, "--gpu", "h100") as (url, _), tempfile.TemporaryDirectory() as folder:
        ours = testbed.benchmark(url=url, input_len=512, output_len=64, out=None, **load).summary
        theirs = {
            "base_url": url,
            "tokenizer": MODEL,
            "random_input_len": 512,
            "random_output_len": 64,
            "result_dir": folder,
        }
        arguments = [*flags(**load, **theirs, percentile_metrics="ttft,tpot,itl,e2el"), "--save-result", "--ignore-eos"]
        command = [Path(python).with_name("vllm"), "bench", "serve", *arguments, "--disable-tqdm"]
        subprocess.run(command, env=vllm_environment(python), check=True, stdout=subprocess.DEVNULL)
        result = json.loads(next(Path(folder).iterdir()).read_text())
    assert result["completed"] == ours["completed"] == load["num_prompts"]
    rows = [[key, f"{ours[key]:.2f}", f"{result[key]:.2f}", f"{ours[key] / result[key] - 1:+.1%}"] for key in MEANS]
    print_table(["Figure", "testbed", "vllm bench serve", "Difference"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", metavar="PYTHON")
    arguments = parser.parse_args()
    http_against_offline()
    generator()
    if arguments.vllm:
        against_vllm_bench(arguments.vllm)
