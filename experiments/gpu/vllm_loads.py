"""Aim 5: loads under which vLLM was measured with Llama-3.1-8B on an H100, repeated on our engine.

The figures are from GuideLLM sweeps by the llm-inferno authors (llm-inferno/model-trainer at 047f0ae0b903,
Apache-2.0), made in October 2025 over HTTP, for six minutes each, with vLLM's default limits and no prefix cache.
"""

import math
from typing import Any, NamedTuple

from experiments.gpu.target import Target
from experiments.harness import print_table
from testbed.config.settings import Settings
from testbed.workload.source import LoadSource

# What the server's front end and the client add to those TTFTs, by a fit to the same sweeps.
FRONT_END_MS = 10
_MIN_SECONDS = 12
# Arrivals last for so many times a request's latency, which leaves a steady state between warm-up and drain.
_LATENCIES_PER_RUN = 8
_SEEDS = 64


class VllmRun(NamedTuple):
    # Lengths are uniform, from half of these means to one and a half times.
    input_tokens: int
    output_tokens: int
    # Arrivals are evenly spaced. With None, one client sends each request when the last has ended.
    requests_per_s: float | None
    mean_ttft_ms: float
    # The mean over all tokens, and so not over requests. That is our mean ITL.
    mean_tpot_ms: float


# From an idle server to a busy one, and from short prompts to long. None is near saturation, where the size of the KV
# pool would decide and a steady state takes minutes.
RUNS = [
    VllmRun(256, 64, None, 16.66, 6.544),
    VllmRun(256, 64, 52.53, 24.05, 9.741),
    VllmRun(1024, 256, 5.333, 40.05, 8.631),
    VllmRun(1024, 256, 12.46, 44.75, 12.91),
    VllmRun(4096, 64, 5.099, 116.0, 14.12),
]


def load_of(run: VllmRun, shrink: int = 1) -> dict[str, Any]:
    """Returns the settings of a run's load, but for its rate."""
    latency_s = (run.mean_ttft_ms + run.output_tokens * run.mean_tpot_ms) / 1e3
    seconds = max(_MIN_SECONDS, _LATENCIES_PER_RUN * latency_s)
    requests = seconds * (run.requests_per_s or 1 / latency_s)
    load: dict[str, Any] = {
        "input_len": _lengths(run.input_tokens // shrink),
        "output_len": _lengths(run.output_tokens // shrink),
        "num_prompts": math.ceil(requests / shrink),
    }
    load["seed"] = _typical_seed(load, run.input_tokens // shrink, run.output_tokens // shrink, _SEEDS // shrink)
    if run.requests_per_s:
        return load | {"burstiness": math.inf, "trim": True}
    return load | {"max_concurrency": 1}


def beside_vllm(target: Target) -> None:
    print(
        "vLLM's figures are published ones, from another H100, with real weights and over HTTP. Ours are measured in "
        "the engine's process, **without HTTP, tokenizing or detokenizing**, with greedy sampling, and without each "
        f"run's warm-up and drain. A fit to vLLM's runs puts their front end at about {FRONT_END_MS} ms of TTFT, so "
        "the aims also give an estimate with that added to ours. TPOT is the mean over all tokens."
    )
    tpot_ratios = []
    ttft_ratios = []
    estimated_ratios = []

    def row(run: VllmRun) -> list[str]:
        summary = target.serve(run.requests_per_s or math.inf, **load_of(run, target.shrink))
        ttft_ms = summary["mean_ttft_ms"]
        tpot_ms = summary["mean_itl_ms"]
        tpot_ratios.append(tpot_ms / run.mean_tpot_ms)
        ttft_ratios.append(ttft_ms / run.mean_ttft_ms)
        estimated_ratios.append((ttft_ms + FRONT_END_MS) / run.mean_ttft_ms)
        return [
            f"{run.input_tokens:,} in, {run.output_tokens} out",
            run.requests_per_s or "one client",
            summary["completed"],
            f"{tpot_ms:.2f} / {run.mean_tpot_ms:.2f} = {tpot_ratios[-1]:.2f}",
            f"{ttft_ms:.1f} / {run.mean_ttft_ms:.1f} = {ttft_ratios[-1]:.2f}",
        ]

    headers = ["Mean tokens", "Requests/s", "Requests", "TPOT, ms: ours / vLLM's", "TTFT, ms: ours / vLLM's"]
    print_table(headers, map(row, RUNS))
    target.findings.add_ratios("tpot", tpot_ratios)
    target.findings.add_ratios("ttft", ttft_ratios, estimated_ratios, f"{FRONT_END_MS} ms for a front end")


def _typical_seed(load: dict[str, Any], input_tokens: int, output_tokens: int, seeds: int) -> int:
    """Returns the seed whose lengths are nearest to their means. By chance, a short run's could be 7% off."""
    source = LoadSource(Settings(**load))
    requests = load["num_prompts"]
    # About those that lie between the warm-up and the drain.
    counted = slice(requests // 5, math.ceil(0.9 * requests))

    def error(seed: int) -> float:
        workload = source.workload(math.inf, seed, requests)
        input_error = workload.input_tokens[counted].mean() / input_tokens - 1
        output_error = workload.output_tokens[counted].mean() / output_tokens - 1
        return math.hypot(input_error, output_error)

    return min(range(seeds), key=error)


def _lengths(mean: int) -> str:
    return f"{mean // 2}-{mean * 3 // 2}"
