"""The tuner beside an exhaustive grid, and its advice on seeds that it has never seen.

    python experiments/accuracy/tuner_quality.py

It takes about twenty minutes on two cores.
"""

import json
from itertools import product
from statistics import mean
from typing import Any

import testbed
from experiments.harness import TESTBED, flags, measure, print_table
from testbed.config.settings import parse_settings
from testbed.studies.search.journal import Journal
from testbed.studies.search.workers import workers
from testbed.studies.tuning.dimensions import DEFAULT_SEARCH
from testbed.studies.tuning.trials import TrialJob, try_settings

WORKLOADS: dict[str, dict[str, Any]] = {
    "512 in, 32 out": {"slo": "p99_e2e<500ms"},
    "1,024 in, 256 out": {"input_len": 1024, "output_len": 256, "slo": "p99_ttft<500ms,p99_itl<50ms"},
    "`code`": {"workload": "code", "slo": "p99_ttft<1s,p99_itl<40ms"},
}
BUDGETS = (256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 2048, 3072, 4096, 6144, 8192, 16384)
SEQUENCES = (16, 32, 64, 128, 256, 1024)
CAPS = (0, 256, 768)
GRID_REQUESTS = 6000
# The tuned settings and the grid's best few meet on these seeds, in runs of this length.
FINAL_SEEDS = range(100, 104)
FINAL_REQUESTS = 16_000
FINALISTS = 4
# Ten times the length of a trial.
SAFETY_SEEDS = list(range(1000, 1020))
SAFETY_REQUESTS = 40_000


def capacities(journal: Journal, studies: list[dict[str, Any]], requests: int, guess: float | None) -> list[float]:
    jobs = [TrialJob("sim", parse_settings("sim", study), requests, 0.03, guess) for study in studies]
    return [trial.get("request_goodput", 0.0) for trial in journal.run(try_settings, jobs)]


def against_the_grid(load: dict[str, Any], tuning: dict[str, Any]) -> list[str]:
    longest = load.get("input_len", 8192 if "workload" in load else 512)
    grid = [
        load | dict(zip(DEFAULT_SEARCH, values, strict=True))
        for values in product(BUDGETS, SEQUENCES, CAPS)
        if values[1] <= max(values[0], 256) and values[2] < min(values[0], longest)
    ]
    with workers(len(grid)) as pool:
        journal = Journal(pool)
        scores = capacities(journal, grid, GRID_REQUESTS, None)
        grid_requests = journal.requests
        finalists = [grid[index] for index in sorted(range(len(grid)), key=scores.__getitem__)[-FINALISTS:]]
        ours, *theirs = (
            mean(capacities(journal, [study | {"seed": seed} for seed in FINAL_SEEDS], FINAL_REQUESTS, max(scores)))
            for study in (load | tuning["values"], *finalists)
        )
    return [f"{ours / max(theirs) - 1:+.1%}", f"{len(grid)}", f"{tuning['requests_run'] / grid_requests:.3f}"]


def on_new_seeds(tuning: dict[str, Any]) -> list[str]:
    study = tuning["config"] | {"num_prompts": SAFETY_REQUESTS, "seed": SAFETY_SEEDS, "out": None}
    rates = (tuning["request_rate"], 1.15 * tuning["request_rate"])
    summaries = ([run.summary for run in testbed.simulate(**study, request_rate=rate)] for rate in rates)
    return [f"{sum(summary['slo_met'] for summary in each)} of {len(SAFETY_SEEDS)}" for each in summaries]


def main() -> None:
    headers = [
        "Load",
        "Gain",
        "CPU-s",
        "Against the grid's best",
        "Grid size",
        "Share of its requests",
        "Met at the advised rate",
        "At 1.15 times",
    ]
    print_table(headers, [])
    for name, load in WORKLOADS.items():
        usage = measure(*TESTBED, "tune", "--json", *flags(**load))
        tuning = json.loads(usage.output)
        gain = f"{tuning['gain']['share']:+.0%}"
        row = [name, gain, f"{usage.cpu_s:.0f}", *against_the_grid(load, tuning), *on_new_seeds(tuning)]
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
