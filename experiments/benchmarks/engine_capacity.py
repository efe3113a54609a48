"""The capacity of `testbed serve` beside that of `vllm serve` on this CPU, over HTTP on loopback, under one SLO.

    python experiments/benchmarks/engine_capacity.py PYTHON --vllm-dtype TYPE [--num-prompts 24] [--seeds 3]

PYTHON has vLLM's CPU build. Give vLLM the type that `engine_speed.py` found fastest on this processor.

Each engine is started with every token budget, and one run on each picks its best. On each of several fresh seeds the
two then take turns with the same requests, until each has a rate that meets the SLO and one close by that does not.
Its capacity is interpolated between those. Runs this short do not show that a rate is steady, so they flatter both
engines. The load generator shares the cores.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import testbed
from experiments.accuracy.short_capacity import Point, ShortCapacity
from experiments.benchmarks.engine_speed import DTYPES, MODEL
from experiments.harness import flags, print_table, serving
from experiments.vllm_cpu import vllm_server
from testbed.real.models.loader import locate

BUDGETS = (64, 128, 256)
LENGTHS = {"input_len": "64-192", "output_len": "16-48"}
TTFT = "p90_ttft_ms"
ITL = "p99_itl_ms"
LIMITS_MS = {TTFT: 1000, ITL: 250}
# Budgets are compared at this share of the rate at which the engine gets through a burst.
TUNING_LOAD = 0.7
BURST_REQUESTS = 8
TUNING_SEED = 0
# A search ends once the rate that failed is within this factor of the one that held.
MAX_BRACKET = 1.3
MAX_RUNS = 5


class Engine:
    """One engine's servers, by token budget. Only the one that is sent requests uses the CPU."""

    def __init__(self, name: str, urls: dict[int, str], num_prompts: int) -> None:
        self.name = name
        self.budget = BUDGETS[0]
        self.rate_guess = 0.0
        self._urls = urls
        self._num_prompts = num_prompts

    def tune(self) -> None:
        """Takes the budget with the least TTFT among those that meet the limit on ITL, or else the closest to it."""
        # The bursts also warm each server up.
        bursts = [self._send(budget, TUNING_SEED, num_prompts=BURST_REQUESTS) for budget in BUDGETS]
        self.rate_guess = TUNING_LOAD * max(burst["request_throughput"] for burst in bursts)
        ranks = {}
        for budget in BUDGETS:
            summary = self._send(budget, TUNING_SEED, num_prompts=self._num_prompts, request_rate=self.rate_guess)
            ranks[budget] = (max(summary[ITL], LIMITS_MS[ITL]), summary[TTFT])
        self.budget = min(ranks, key=ranks.get)

    def run_at(self, rate: float, seed: int) -> Point:
        summary = self._send(self.budget, seed, num_prompts=self._num_prompts, request_rate=rate)
        strain = max(summary[key] / limit_ms for key, limit_ms in LIMITS_MS.items())
        return Point(rate, strain, summary["good_share"])

    def _send(self, budget: int, seed: int, **load: Any) -> dict[str, Any]:
        slo = [f"{key.removesuffix('_ms')}<{limit_ms}ms" for key, limit_ms in LIMITS_MS.items()]
        run = testbed.benchmark(url=self._urls[budget], seed=seed, slo=slo, num_warmups=0, out=None, **LENGTHS, **load)
        summary = run.summary
        if summary["completed"] < load["num_prompts"]:
            raise SystemExit(f"Requests to {self.name} failed. {' '.join(summary['warnings'])}")
        latencies = {key: round(summary[key]) for key in LIMITS_MS}
        print(f"{self.name}, budget {budget}, seed {seed}", load, latencies, file=sys.stderr)
        return summary


def start_engines(python: str, vllm_dtype: str, num_prompts: int, stack: ExitStack) -> list[Engine]:
    model = str(locate(MODEL))
    logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    our_urls = {}
    vllm_urls = {}
    for budget in BUDGETS:
        limits = flags(max_num_batched_tokens=budget, max_num_seqs=min(BUDGETS), max_model_len=2048)
        line = [model, *limits, "--no-enable-prefix-caching"]
        our_urls[budget], _ = stack.enter_context(serving(*line, *flags(device="cpu", dtype="bfloat16")))
        vllm_line = ["vllm", "serve", *line, *flags(dtype=vllm_dtype)]
        vllm_urls[budget] = stack.enter_context(vllm_server(python, vllm_line, logs / f"{budget}.log"))
    return [Engine("testbed", our_urls, num_prompts), Engine("vLLM", vllm_urls, num_prompts)]


def is_close(search: ShortCapacity) -> bool:
    return bool(search.held and search.failed and search.failed.rate <= MAX_BRACKET * search.held.rate)


def capacities(engines: list[Engine], seed: int) -> list[float]:
    """Returns each engine's capacity on one seed, in requests a second."""
    searches = {engine: ShortCapacity(engine.rate_guess) for engine in engines}
    for _ in range(MAX_RUNS):
        for engine, search in searches.items():
            if not is_close(search):
                search.points.append(engine.run_at(search.next_rate(), seed))
    rates = []
    for engine, search in searches.items():
        estimate = search.estimate()
        if estimate is None:
            raise SystemExit(f"{engine.name} met the SLO at all of {MAX_RUNS} rates, or at none: {search.points}")
        engine.rate_guess = estimate.rate
        rates.append(estimate.rate)
    return rates


def rows(engines: list[Engine], seeds: int) -> Iterator[list[str]]:
    figures = []
    for seed in range(TUNING_SEED + 1, TUNING_SEED + 1 + seeds):
        ours, theirs = capacities(engines, seed)
        figures.append((ours, theirs, ours / theirs))
        yield [str(seed), *(f"{figure:.2f}" for figure in figures[-1])]
    yield ["Median", *(f"{median(column):.2f}" for column in zip(*figures, strict=True))]


def compare(engines: list[Engine], seeds: int) -> None:
    for engine in engines:
        engine.tune()
    print(f"Capacity in requests a second, with limits of {LIMITS_MS}.")
    headers = [f"{engine.name}, budget {engine.budget}" for engine in engines]
    print_table(["Seed", *headers, "Ratio"], rows(engines, seeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--vllm-dtype", choices=DTYPES, required=True)
    parser.add_argument("--num-prompts", type=int, default=24, help="the requests in each run")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        compare(start_engines(arguments.python, arguments.vllm_dtype, arguments.num_prompts, stack), arguments.seeds)


if __name__ == "__main__":
    main()
