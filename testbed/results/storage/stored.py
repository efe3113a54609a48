"""Computes any latency statistic of a stored run, over the same requests as those in its summary."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.config.slo import quantile_of
from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.results.metrics.distribution import Distribution
from testbed.results.metrics.intervals import SEGMENTS, quantile_interval, segment_edges
from testbed.results.metrics.sample import latency_key
from testbed.results.run import Run
from testbed.results.run_summary import figure_of
from testbed.results.storage.store import read_columns


class Estimate(NamedTuple):
    """A figure, and its 95% bounds as far as they are known."""

    value: float | None
    low: float | None = None
    high: float | None = None


def in_window(run: Run, due_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Returns which requests the run's summary counts. Those are all, unless the run was trimmed."""
    window = run.summary["window"]
    if not window:
        return np.ones(len(due_ns), dtype=bool)
    return (due_ns >= round(window["from_s"] * NS_PER_S)) & (due_ns <= round(window["to_s"] * NS_PER_S))


def distribution_of(run: Run, metric: str) -> Distribution:
    """Reads a latency's distribution in milliseconds. Raises `InputError` for a damaged table."""
    if metric == "itl":
        gaps = read_columns(run, "gaps", "gap_ns", "count")
        return Distribution(gaps["gap_ns"] / NS_PER_MS, gaps["count"])
    values_ms, _ = _read_latencies(run, metric)
    return Distribution(values_ms)


def statistic_of(run: Run, statistic: str, metric: str) -> Estimate:
    """Returns a latency statistic in milliseconds, from the summary or else from the tables.

    Raises `InputError` for a damaged table.
    """
    summary = run.summary
    quantile = quantile_of(statistic)
    key = latency_key(statistic, metric)
    if key in summary or quantile is None:
        bounds_ms = summary["intervals"][key] or ()
        return Estimate(figure_of(summary, key), *bounds_ms)
    if metric == "itl":
        return Estimate(distribution_of(run, metric).statistic(quantile))
    return _quantile_from_requests(run, quantile, metric)


def _quantile_from_requests(run: Run, quantile: float, metric: str) -> Estimate:
    values_ms, due_ns = _read_latencies(run, metric)
    distribution = Distribution(values_ms)
    value_ms = distribution.statistic(quantile)
    # Requests that came all at once give no interval.
    if value_ms is None or not np.ptp(due_ns):
        return Estimate(value_ms)
    segments = np.searchsorted(segment_edges(due_ns), due_ns, "right")
    above = np.bincount(segments, values_ms > value_ms, SEGMENTS)
    counts = np.bincount(segments, minlength=SEGMENTS)
    interval = quantile_interval(distribution, quantile, above, counts)
    if interval is None:
        return Estimate(value_ms)
    low_ms, high_ms = interval
    if math.isinf(high_ms):
        return Estimate(value_ms, low_ms)
    return Estimate(value_ms, low_ms, high_ms)


def _read_latencies(run: Run, metric: str) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Returns the latency in milliseconds and the due time of each request that counts and has that latency."""
    values_ms, due_ns = read_columns(run, "requests", f"{metric}_ms", "due_ns").values()
    rows = in_window(run, due_ns) & ~np.isnan(values_ms)
    return values_ms[rows], due_ns[rows]
