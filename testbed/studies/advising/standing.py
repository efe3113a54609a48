"""How a deployment stands to its SLOs: whether they are met now, and how much more it can take."""

import math
from collections.abc import Sequence

from testbed.config.slo import Slo
from testbed.config.units import NS_PER_MS
from testbed.studies.advising.period import MEAN_KEYS, Period
from testbed.studies.advising.replay import Draw, pooled
from testbed.studies.advising.summary import Headroom, SloNow
from testbed.studies.tuning.summary import CapacityEstimate


def slo_now(slo: Slo, period: Period, draws: list[Draw]) -> SloNow:
    """Judges by the metrics where they decide it, and by the calibrated simulation within a bucket."""
    limit_ms = slo.limit_ns / NS_PER_MS
    low_ms, high_ms = _observed_bounds_ms(slo, period)
    simulated_ms = pooled(draws, slo.metric).statistic(slo.quantile)
    # A bucket does not hold its lower bound.
    is_decided = high_ms <= limit_ms or low_ms >= limit_ms
    return {
        "slo": str(slo),
        "met": high_ms <= limit_ms if is_decided else (simulated_ms or 0) <= limit_ms,
        "basis": "observed" if is_decided else "simulated",
        "observed_ms": [low_ms, high_ms if math.isfinite(high_ms) else None],
        "simulated_ms": simulated_ms,
    }


def headroom_of(capacity: CapacityEstimate | None, rate: float) -> Headroom:
    """Returns the headroom over `rate`, whose range holds both chance and the model's error."""
    if capacity is None:
        return {"share": -1, "low": -1, "high": -1}
    band = capacity.get("error_band")
    lows = [capacity["rate"], capacity["low"] or capacity["rate"]]
    highs = [capacity["rate"], capacity["high"] or 0]
    if band:
        lows.append(band["low"] or 0)
        highs.append(band["high"] or 0)
    return {"share": capacity["rate"] / rate - 1, "low": min(lows) / rate - 1, "high": max(highs) / rate - 1}


def within_observed(headroom: Headroom, slos: Sequence[SloNow], overloaded: bool) -> Headroom:
    """Moves a simulated headroom to what was seen: there is none where an SLO was missed or the server fell behind."""
    was_missed = overloaded or any(slo["basis"] == "observed" and not slo["met"] for slo in slos)
    if was_missed:
        return {"share": min(0, headroom["share"]), "low": min(0, headroom["low"]), "high": min(0, headroom["high"])}
    if all(slo["basis"] == "observed" for slo in slos):
        # A short period may have been lucky, so only the upper end moves.
        return headroom | {"high": max(0, headroom["high"])}
    return headroom


def _observed_bounds_ms(slo: Slo, period: Period) -> tuple[float, float]:
    if slo.quantile is None:
        mean_ms = period.figures.get(MEAN_KEYS[slo.metric])
        return (0, math.inf) if mean_ms is None else (mean_ms, mean_ms)
    if period.shares_of_parts and slo.metric in period.shares_of_parts:
        return _bounds_of_sum_ms(slo.quantile, *period.shares_of_parts[slo.metric])
    shares = period.shares_within.get(slo.metric, {})
    low_ms = max((bound for bound, share in shares.items() if share < slo.quantile), default=0)
    high_ms = min((bound for bound, share in shares.items() if share >= slo.quantile), default=math.inf)
    return low_ms, high_ms


def _bounds_of_sum_ms(quantile: float, first: dict[float, float], second: dict[float, float]) -> tuple[float, float]:
    """Bounds a quantile of the sum of two latencies, however the two go together."""
    low_ms = max((bound for bound, share in [*first.items(), *second.items()] if share < quantile), default=0)
    # A sum is above two bounds together only if a part is above its own.
    sums_ms = [
        bound + other_bound
        for bound, share in first.items()
        for other_bound, other_share in second.items()
        if share + other_share - 1 >= quantile
    ]
    return low_ms, min(sums_ms, default=math.inf)
