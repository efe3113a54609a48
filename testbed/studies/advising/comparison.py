"""Sets simulated figures beside observed ones, and says by how much each may differ."""

import math
from itertools import groupby
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from testbed.results.metrics.distribution import Distribution
from testbed.studies.advising.period import Period
from testbed.studies.advising.replay import Arrivals, Draw, pooled


class _Rule(NamedTuple):
    title: str
    # How far the logarithm may be off, apart from chance.
    tolerance: float
    # Added to both sides, so that a difference between two small values does not count.
    floor: float = 0
    is_fitted: bool = True


_RULES = {
    "mean_ttft_ms": _Rule("Mean TTFT (ms)", 0.25, 5),
    "mean_tpot_ms": _Rule("Mean TPOT (ms)", 0.15),
    "mean_itl_ms": _Rule("Mean ITL (ms)", 0.15),
    "mean_e2el_ms": _Rule("Mean e2e (ms)", 0.2),
    # Servers count it differently, and TTFT holds it already.
    "mean_queue_ms": _Rule("Mean queue time (ms)", 0.6, is_fitted=False),
    "mean_prefill_ms": _Rule("Mean prefill time (ms)", 0.25, 2),
    # No fitted term is the KV link's.
    "mean_handover_ms": _Rule("Mean hand-over time (ms)", 0.4, is_fitted=False),
    "running": _Rule("Running requests", 0.5, 2, is_fitted=False),
    "kv_usage": _Rule("KV usage", 0.5, 0.15, is_fitted=False),
    "preemptions_per_request": _Rule("Preemptions a request", 1.0, 0.05, is_fitted=False),
    "hit_rate": _Rule("Prefix hit rate", 0.15, 0.5, is_fitted=False),
}
_GAUGES = ("running", "kv_usage")
# Fewer readings of a gauge say little of its mean.
_MIN_GAUGE_READINGS = 10
# For each histogram: its title, and how far the logarithm of a bucket's bound may be moved to give the observed share.
_HISTOGRAMS = {"ttft": ("TTFT", 0.3), "itl": ("ITL", 0.25), "tpot": ("TPOT", 0.2), "e2e": ("e2e", 0.25)}
_HISTOGRAMS["prefill_ttft"] = ("the prefill side's TTFT", 0.3)
# Shares are compared as arcsines of their roots. This is 15 points around a half, and 2 points at either end.
_SHARE_TOLERANCE = 0.15
# The fit blurs simulated latencies by this much, or a share would jump as a common value crosses a bound. So that the
# blur itself moves nothing, a bound may be off by twice as much.
_BLUR = 0.04
# Chance may move a figure by this many standard deviations, but a period that it moves further shows nothing.
_DEVIATIONS = 2.5
_MAX_CHANCE = 0.5


class Figure(NamedTuple):
    """An observed figure beside the simulated one."""

    key: str
    title: str
    observed: float
    simulated: float
    # Their difference over what is allowed, so above 1 they disagree. It is None for one that is only shown.
    miss: float | None
    # What the fit makes small.
    residual: float = 0


def compare(period: Period, draws: list[Draw], arrivals: Arrivals) -> list[Figure]:
    """Returns the period's means, and then the share within each bound of its histograms."""
    figures = [_mean(key, period, draws, arrivals) for key in _RULES if key in period.figures]
    for metric in _HISTOGRAMS:
        # How long a backlog has been growing decides how its waits are spread.
        depends_on_backlog = arrivals.pattern == "clients" and period.is_backlogged and metric not in ("itl", "tpot")
        if metric in period.shares_within and not depends_on_backlog:
            figures += _shares(metric, period, draws)
    return figures


def worst_of_each(figures: list[Figure]) -> list[Figure]:
    """Keeps of each histogram the bound that agrees least, or else the one nearest to its median."""

    def interest(figure: Figure) -> tuple[float, float]:
        return round(figure.miss or 0, 1), -abs(figure.observed - 0.5)

    return [max(group, key=interest) for _, group in groupby(figures, key=lambda figure: figure.key)]


def _mean(key: str, period: Period, draws: list[Draw], arrivals: Arrivals) -> Figure:
    rule = _RULES[key]
    observed = period.figures[key]
    values = [draw.figures.get(key, 0) for draw in draws]
    if key in _GAUGES:
        # The gauges were also read while no requests came.
        values = [value / arrivals.speed_up for value in values]
    simulated = fmean(values)
    if key in _GAUGES and (period.gauge_readings < _MIN_GAUGE_READINGS or arrivals.pattern == "peak"):
        return Figure(key, rule.title, observed, simulated, None)
    floor = max(rule.floor, 1e-6)
    if key == "mean_queue_ms":
        # Servers differ in whether the front end and the wait for the running step count as time in the queue.
        floor = max(1, period.figures["mean_ttft_ms"] - observed)
    if key == "mean_handover_ms":
        # A decode server starts a transfer, and learns of its end, only between its steps.
        floor = 2 * period.figures.get("mean_itl_ms", 0) + 1
    error = math.log((simulated + floor) / (observed + floor))
    allowed = math.hypot(rule.tolerance, _chance([math.log(value + floor) for value in values]))
    residual = error / rule.tolerance if rule.is_fitted else 0
    return Figure(key, rule.title, observed, simulated, abs(error) / allowed, residual)


def _shares(metric: str, period: Period, draws: list[Draw]) -> list[Figure]:
    title, slack = _HISTOGRAMS[metric]
    sample = pooled(draws, metric)
    figures = []
    for bound_ms, observed in period.shares_within[metric].items():
        least = _angle(_share_within(sample, bound_ms / math.exp(slack)))
        most = _angle(_share_within(sample, bound_ms * math.exp(slack)))
        beyond = max(0, least - _angle(observed), _angle(observed) - most)
        by_draw = [_angle(_share_within(pooled([draw], metric), bound_ms)) for draw in draws]
        miss = beyond / math.hypot(_SHARE_TOLERANCE, _chance(by_draw) / 2)
        # A histogram has a few bounds that matter, and counts about as much as a mean.
        low, high = (_angle(_blurred_share(sample, bound_ms * math.exp(side * 2 * _BLUR))) for side in (-1, 1))
        residual = (min(high, max(low, _angle(observed))) - _angle(observed)) / (2 * _SHARE_TOLERANCE)
        name = f"Share of {title} within {bound_ms:,g} ms"
        figures.append(Figure(f"{metric}_share", name, observed, _share_within(sample, bound_ms), miss, residual))
    return figures


def _share_within(sample: Distribution, bound_ms: float) -> float:
    return float(sample.counts[: np.searchsorted(sample.values, bound_ms, "right")].sum()) / max(1, len(sample))


def _blurred_share(sample: Distribution, bound_ms: float) -> float:
    within = ndtr(np.log(bound_ms / np.maximum(sample.values, 1e-6)) / _BLUR)
    return float(within @ sample.counts) / max(1, len(sample))


def _angle(share: float) -> float:
    return math.asin(math.sqrt(min(1, max(0, share))))


def _chance(by_draw: list[float]) -> float:
    """Returns how far one period may lie from the mean of these draws."""
    if len(by_draw) == 1:
        return 0
    return min(_MAX_CHANCE, _DEVIATIONS * stdev(by_draw) * math.sqrt(1 + 1 / len(by_draw)))
