"""Any latency statistic of a stored run, of the same requests as those in its summary."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.config.slo import quantile_of
from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.results.metrics.distribution import Distribution
from testbed.results.metrics.intervals import SEGMENTS, quantile_interval
from testbed.results.metrics.sample import latency_key
from testbed.results.run import Run
from testbed.results.storage.store import read_columns


class Estimate(NamedTuple):
    """A figure, and its 95% bounds as far as they are known."""

    value: float | None
    low: float | None = None
    high: float | None = None


def counted(run: Run, due_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which requests its summary is of."""
    if not (window := run.info["summary"]["window"]):
        return np.ones(len(due_ns), dtype=bool)
    return (due_ns >= round(window["from_s"] * NS_PER_S)) & (due_ns <= round(window["to_s"] * NS_PER_S))


def distribution_of(run: Run, metric: str) -> Distribution:
    """In milliseconds. Raises `InputError`."""
    if metric == "itl":
        gaps = read_columns(run, "gaps", "gap_ns", "count")
        return Distribution(gaps["gap_ns"] / NS_PER_MS, gaps["count"])
    return Distribution(_samples(run, metric)[0])


def statistic_of(run: Run, statistic: str, metric: str) -> Estimate:
    """In milliseconds. Tables are read only for one that the summary lacks. Raises `InputError`."""
    summary, quantile = run.info["summary"], quantile_of(statistic)
    if (key := latency_key(statistic, metric)) in summary or quantile is None:
        return Estimate(summary[key], *(summary["intervals"][key] or ()))
    if metric == "itl":
        return Estimate(distribution_of(run, metric).statistic(quantile))
    values, due_ns = _samples(run, metric)
    if (value := (sample := Distribution(values)).statistic(quantile)) is None or not np.ptp(due_ns):
        return Estimate(value)
    segments = np.searchsorted(np.quantile(due_ns, np.arange(1, SEGMENTS) / SEGMENTS), due_ns, "right")
    above, counts = np.bincount(segments, values > value, SEGMENTS), np.bincount(segments, minlength=SEGMENTS)
    bounds = quantile_interval(sample, quantile, above, counts) or ()
    return Estimate(value, *(None if math.isinf(bound) else bound for bound in bounds))


def _samples(run: Run, metric: str) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    values, due_ns = read_columns(run, "requests", f"{metric}_ms", "due_ns").values()
    rows = counted(run, due_ns) & ~np.isnan(values)
    return values[rows], due_ns[rows]
