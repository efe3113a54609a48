"""The simulator's pick among six token budgets, beside the real engine's, on this machine's CPU.

    python experiments/accuracy/budget_pick.py

A shared machine's speed drifts by more than the budgets differ. So they take turns in many short runs on the same
requests, and each figure is a geometric mean over those. It takes about six minutes on two cores.
"""

import random
from statistics import geometric_mean

from experiments.harness import print_table
from testbed.config.settings import Settings
from testbed.studies.backends.base import Backend
from testbed.studies.backends.real import RealBackend
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.calibration.calibrate import calibrate
from testbed.studies.runs import perform
from testbed.workload.source import LoadSource

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGETS = (8, 16, 32, 64, 128, 2048)
ROUNDS = 12
REQUESTS = 10
SHARE_OF_CAPACITY = 0.7
LOAD = Settings(model=MODEL, input_len="60-140", output_len=8, num_prompts=REQUESTS, num_blocks=1024)


def summary(backend: Backend, rate: float, **changes: int) -> dict[str, float]:
    settings = LOAD.replace(**changes)
    return perform(backend, LoadSource(settings), settings, rate).summary


def main() -> None:
    profile, _ = calibrate(Settings(model=MODEL), [])
    rate = SHARE_OF_CAPACITY * summary(SimBackend(LOAD, profile), float("inf"), num_prompts=200)["request_throughput"]
    configurations = [LOAD.replace(max_num_batched_tokens=budget) for budget in BUDGETS]
    backends = [*(SimBackend(settings, profile) for settings in configurations), *map(RealBackend, configurations)]
    latencies_ms: list[list[float]] = [[] for _ in backends]
    for seed in range(ROUNDS):
        for index in random.Random(seed).sample(range(len(backends)), len(backends)):
            latencies_ms[index].append(summary(backends[index], rate, seed=seed)["mean_e2el_ms"])
    means_ms = list(map(geometric_mean, latencies_ms))
    predicted_ms = means_ms[: len(configurations)]
    measured_ms = means_ms[len(configurations) :]
    rows = [[f"{value:,.0f}" for value in row] for row in zip(BUDGETS, predicted_ms, measured_ms, strict=True)]
    print_table(["Token budget", "Predicted e2e, ms", "Measured, ms"], rows)
    pick = predicted_ms.index(min(predicted_ms))
    behind = measured_ms[pick] / min(measured_ms) - 1
    print(f"At {rate:.2g} requests/s the simulator picks {BUDGETS[pick]}, which is {behind:.1%} behind the best.")


if __name__ == "__main__":
    main()
