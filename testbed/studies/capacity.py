"""The highest rate at which a simulated configuration is steady and meets the SLOs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from testbed.config.settings import Settings
from testbed.results.run import Run
from testbed.studies.runs import run_once
from testbed.studies.simulated import Simulated
from testbed.workload.source import LoadSource

# Below this share of the most that an engine can complete, requests hardly ever meet.
_IDLE_SHARE = 1 / 2000


# A sped-up trace that completes at less than this share of its rate is only filling a queue.
_KEEPING_UP = 0.8


def holds(run: Run) -> bool:
    """A trace is not stationary, so it need not be steady."""
    summary = run.summary
    if run.config["trace"]:
        return bool(summary["slo_met"] and summary["request_throughput"] >= _KEEPING_UP * summary["request_rate"])
    return bool(summary["slo_met"] and summary["steady"])


@dataclass
class Probe:
    """Runs one configuration at any rate, on the same random numbers."""

    source: LoadSource
    settings: Settings

    def __post_init__(self) -> None:
        self.backend = Simulated(self.settings)

    def __call__(self, rate: float) -> Run:
        return run_once(self.backend, self.source, self.settings, rate)

    def saturation_rate(self) -> float:
        """Requests completed per second when all are sent at once."""
        return self(math.inf).summary["request_throughput"] or 0.0


def find_capacity(
    probe: Callable[[float], Run],
    guess: float,
    saturation_rate: float,
    *,
    first_step: float,
    precision: float,
) -> tuple[Run | None, Run]:
    """Widens a bracket from `guess`, in growing steps, and then halves it until it is within `precision`.

    Returns the fastest run that held, if any did, and the slowest that did not.
    """
    best = probe(guess)
    worst, low, high, step = best, guess, guess, 1 + first_step
    if holds(best):
        while holds(worst := probe(high := low * step)):
            best, low, step = worst, high, step**2
            if low > saturation_rate / _IDLE_SHARE:
                return best, worst
    else:
        floor = saturation_rate * _IDLE_SHARE
        while not holds(best := probe(low := max(high / step, floor))):
            worst, high, step = best, low, step**2
            if low == floor:
                return None, worst
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        if holds(run := probe(middle)):
            best, low = run, middle
        else:
            worst, high = run, middle
    return best, worst
