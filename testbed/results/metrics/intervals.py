"""Confidence intervals for a latency's mean or percentile, from one run whose requests are correlated.

The run is cut into a few long segments. How much they differ gives the error of the share of samples above a
percentile, and the percentiles at that share's bounds are the interval (Woodruff's method).
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.results.metrics.distribution import Distribution

SEGMENTS = 16
# Student's t, two-sided 95%, with SEGMENTS - 1 degrees of freedom.
_T_95 = 2.131
_FEWEST_SAMPLES = 2 * SEGMENTS
Interval = tuple[float, float]


def correlation_factor(residuals: NDArray[Any]) -> float:
    """By how much a variance must be widened because neighbouring segments are still alike."""
    squares = residuals @ residuals
    correlation = float(np.clip(residuals[1:] @ residuals[:-1] / squares, 0, 0.9)) if squares else 0.0
    return (1 + correlation) / (1 - correlation)


def mean_interval(mean: float, sums: NDArray[Any], counts: NDArray[Any]) -> Interval | None:
    """`sums` and `counts` are of each segment. It is None if there are too few samples."""
    if counts.sum() < _FEWEST_SAMPLES or math.isinf(mean):
        return None
    half = _T_95 * math.sqrt(_ratio_variance(sums, counts))
    return max(0.0, mean - half), mean + half


def quantile_interval(
    sample: Distribution, quantile: float, above: NDArray[Any], counts: NDArray[Any]
) -> Interval | None:
    """`above` is each segment's count of samples above about that quantile.

    Too few samples leave no upper bound. If there are enough but the slow ones come in a few bursts, it is the largest.
    """
    if counts.sum() < _FEWEST_SAMPLES or quantile == 1:
        return None
    share = above.sum() / counts.sum()
    # Correlated samples say no more than so many independent ones.
    independent = share * (1 - share) / variance if (variance := _ratio_variance(above, counts)) else math.inf
    half = _T_95 * math.sqrt(quantile * (1 - quantile) / min(independent, len(sample)))
    low, high = (sample.statistic(min(1, max(0, quantile + side))) or 0.0 for side in (-half, half))
    return low, high if quantile ** len(sample) <= 0.05 else math.inf


def t_interval(values: list[float]) -> tuple[float, float, float]:
    """The mean of two or more independent values, and its 95% bounds."""
    from scipy.special import stdtrit

    mean = math.fsum(values) / len(values)
    half = float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1)) / math.sqrt(len(values))
    return mean, mean - half, mean + half


def mean_with_bounds(values: list[float]) -> tuple[float, float | None, float | None]:
    """As `t_interval`, but values that are all equal are one sample, and give no bounds."""
    return t_interval(values) if len(set(values)) > 1 else (values[0], None, None)


def _ratio_variance(sums: NDArray[Any], counts: NDArray[Any]) -> float:
    residuals = sums - counts * (sums.sum() / counts.sum())
    return (
        float(residuals @ residuals)
        * SEGMENTS
        / (SEGMENTS - 1)
        / float(counts.sum()) ** 2
        * correlation_factor(residuals)
    )
