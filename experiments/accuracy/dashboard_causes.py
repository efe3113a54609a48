"""Checks the cause that the dashboard names: would twice as much of that resource have made the run faster?

    python experiments/accuracy/dashboard_causes.py [--runs 100] [--seed 0]

It draws deployments and loads at random, from light to overloaded, and simulates each again with each resource doubled.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from testbed import InputError, simulate
from testbed.cost.gpus import find_gpu
from testbed.dashboards.bottleneck import find_bottleneck
from testbed.dashboards.run_records import RunRecords
from testbed.results.run import Run

# A relief helps if it takes this share off the latency in question.
MIN_GAIN = 0.05
REQUESTS = 400
LOADS = [
    {"input_len": 64, "output_len": 512},
    {"input_len": 512, "output_len": 32},
    {"input_len": "500-1500", "output_len": "100-400"},
    {"input_len": "4000-8000", "output_len": "10-50"},
    {"input_len": "3000-5000", "output_len": "300-600"},
    {"workload": "code"},
    {"workload": "agents", "think_time": "0s"},
]
DEPLOYMENTS = [
    {},
    {},
    {"gpu": "a100", "block_size": 16, "gpu_memory_utilization": 0.9},
    {"gpu": "l40s"},
    {"model": "Mixtral-8x7B-v0.1", "tensor_parallel_size": 2},
    {"replicas": 2},
    {"model": "Llama-3.1-70B", "tensor_parallel_size": 8},
    {"prefill_replicas": 1, "decode_replicas": 1, "kv_link_gb_s": 2},
    {"prefill_replicas": 1, "decode_replicas": 1, "kv_link_gb_s": 50},
]
LIMITS = {
    "max_num_seqs": [4, 16, 64],
    "max_num_batched_tokens": [128, 512, 2048, 16384],
    "max_concurrency": [4, 16, 64],
    "kv_tokens": [10_000, 20_000, 50_000],
}
SHARES_OF_CAPACITY = [0.2, 0.6, 0.85, 1.0, 1.3, 2.5]
STATISTICS = ["mean_e2e", "mean_e2e", "p99_e2e", "p99_ttft", "p99_tpot", "p99_itl"]


def draw_settings(rng: random.Random) -> dict[str, Any]:
    settings: dict[str, Any] = {"gpu": "h100", "block_size": 64, "num_prompts": REQUESTS}
    settings |= rng.choice(LOADS) | rng.choice(DEPLOYMENTS)
    settings |= {name: rng.choice(LIMITS[name]) for name in rng.sample(list(LIMITS), rng.choice([0, 1, 1, 1, 2]))}
    if tokens := settings.pop("kv_tokens", None):
        settings["num_blocks"] = tokens // settings["block_size"]
    capacity = simulate(**settings, out=None).summary["request_throughput"]
    return settings | {"request_rate": capacity * rng.choice(SHARES_OF_CAPACITY)}


def reliefs(run: Run, settings: dict[str, Any], folder: Path) -> dict[str, dict[str, Any]]:
    """Returns, for each resource, the settings that double it."""
    engine = run.info["engine"]
    doubled = {
        "kv_cache": {"num_blocks": 2 * engine["num_blocks"]},
        "max_num_seqs": {"max_num_seqs": 2 * engine["max_num_seqs"]},
        "token_budget": {"max_num_batched_tokens": 2 * engine["max_num_batched_tokens"]},
        "compute": {"gpu": faster_gpu(settings["gpu"], folder / "compute.yaml", compute=2)},
        "bandwidth": {"gpu": faster_gpu(settings["gpu"], folder / "bandwidth.yaml", bandwidth=2)},
    }
    for resource, name in (("client", "max_concurrency"), ("kv_link", "kv_link_gb_s")):
        if name in settings:
            doubled[resource] = {name: 2 * settings[name]}
    unchanged = {
        name: engine[name] for name in ("num_blocks", "max_num_seqs", "max_num_batched_tokens", "max_model_len")
    }
    return {resource: settings | unchanged | changes for resource, changes in doubled.items()}


def faster_gpu(name: str, file: Path, compute: float = 1, bandwidth: float = 1) -> str:
    gpu = find_gpu(name)
    sheet = {"like": gpu.key, "mem_gib": 2000, "interconnect_gb_s": gpu.interconnect_gb_s}
    sheet |= {"bf16_tflops": compute * gpu.bf16_tflops, "mem_bandwidth_gb_s": bandwidth * gpu.bandwidth_gb_s}
    file.write_text(yaml.safe_dump(sheet))
    return str(file)


def check(rng: random.Random, folder: Path) -> tuple[str, str]:
    """Returns the resource that is named for a random run, and what doubling it does."""
    settings = draw_settings(rng)
    statistic = rng.choice(STATISTICS)
    run = simulate(**settings, out=folder)
    if run.summary["steady"] is False:
        statistic = "mean_e2e"
    key = f"{statistic.replace('e2e', 'e2el')}_ms"
    if statistic != "mean_e2e":
        settings["slo"] = f"{statistic}<{0.8 * run.summary[key]:.3f}ms"
        run = simulate(**settings, out=folder)
    bottleneck = find_bottleneck(RunRecords(run))
    gains = {
        resource: 1 - simulate(**relieved, out=None).summary[key] / run.summary[key]
        for resource, relieved in reliefs(run, settings, folder).items()
    }
    if bottleneck.resource not in gains:
        verdict = "cannot be doubled"
    elif gains[bottleneck.resource] < MIN_GAIN:
        verdict = "does not help"
    else:
        verdict = (
            "helps"
            if gains[bottleneck.resource] >= max(gains.values()) / 2
            else "helps, under half as much as the best"
        )
    if verdict != "helps":
        print(
            settings,
            bottleneck.explanation,
            {name: f"{gain:.0%}" for name, gain in gains.items()},
            "",
            sep="\n",
            flush=True,
        )
    return bottleneck.resource, verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    verdicts: Counter[tuple[str, str]] = Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.runs):
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdicts[check(random.Random(seed), Path(folder))] += 1
            except InputError as error:
                print(f"Left out: {error}")
    for (resource, verdict), count in sorted(verdicts.items()):
        print(f"{count:4} x {resource} {verdict}")


if __name__ == "__main__":
    main()
