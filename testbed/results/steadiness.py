"""Whether a run kept up with its arrivals, and so would look the same if it went on."""

import numpy as np
from numpy.typing import NDArray

from testbed.results.records import Table

GROWTH_LIMIT = 0.01
_WARM_UP_SHARE = 0.2
_MIN_REQUESTS = 100
_BATCHES = 12
_SAMPLES_PER_BATCH = 200
# Student's t, one-sided 95%, with _BATCHES - 2 degrees of freedom.
_T_95 = 1.812


def is_steady(requests: Table) -> bool | None:
    """True if the backlog surely grows by under 1% of the arrival rate, False if surely by more, else None."""
    due = np.sort(requests["due_ns"])
    if "pause_ns" in requests:
        # The load tails off once the last conversation has begun.
        due = due[due <= requests["due_ns"][requests["pause_ns"] < 0].max()]
    started = np.where(requests["admitted_ns"] >= 0, requests["admitted_ns"], requests["finish_ns"])
    span = float(due[-1] - due[0])
    if len(due) < _MIN_REQUESTS or not span:
        return None
    # An engine fills for as long as requests stay in it, and that growth is not overload.
    warm_up = max(_WARM_UP_SHARE * span, 2 * float(np.quantile(requests["finish_ns"] - started, 0.9)))
    warm_up = max(warm_up, conversation_ns(requests))
    if warm_up <= span / 2:
        low, high = _growth_bounds(due, requests["finish_ns"], due[0] + warm_up)
        if high < GROWTH_LIMIT or low > GROWTH_LIMIT:
            return high < GROWTH_LIMIT
    # A queue that grows shows overload even in a run too short to warm up.
    low, _ = _growth_bounds(due, started, due[0] + _WARM_UP_SHARE * span)
    return False if low > GROWTH_LIMIT else None


def conversation_ns(requests: Table) -> float:
    """The p90 of how long conversations last, less their time in queues. It is 0 if there are none."""
    if "pause_ns" not in requests:
        return 0
    served_ns = np.where(requests["admitted_ns"] >= 0, requests["finish_ns"] - requests["admitted_ns"], 0)
    firsts = np.flatnonzero(requests["pause_ns"] < 0)
    return float(np.quantile(np.add.reduceat(served_ns + np.maximum(requests["pause_ns"], 0), firsts), 0.9))


def _growth_bounds(due_ns: NDArray[np.int64], left_ns: NDArray[np.int64], from_ns: float) -> tuple[float, float]:
    """Confidence bounds on how fast the count of requests due but not yet left grows, per arrival.

    The count is averaged over a few long batches and a line is fitted. Neighbouring batches may still be
    alike, so the standard error is widened by their autocorrelation.
    """
    times = np.linspace(from_ns, due_ns[-1], _BATCHES * _SAMPLES_PER_BATCH)
    backlog = np.searchsorted(due_ns, times, "right") - np.searchsorted(np.sort(left_ns), times, "right")
    means = backlog.reshape(_BATCHES, -1).mean(axis=1)
    centred = np.arange(_BATCHES) - (_BATCHES - 1) / 2
    slope = centred @ means / (centred @ centred)
    residuals = means - means.mean() - slope * centred
    squares = residuals @ residuals
    correlation = float(np.clip(residuals[1:] @ residuals[:-1] / squares, 0, 0.9)) if squares else 0.0
    error = np.sqrt(squares / (_BATCHES - 2) / (centred @ centred) * (1 + correlation) / (1 - correlation))
    arrivals_per_batch = np.count_nonzero(due_ns >= from_ns) / _BATCHES
    return float((slope - _T_95 * error) / arrivals_per_batch), float((slope + _T_95 * error) / arrivals_per_batch)
