"""Whether a run kept up with its arrivals, and so would look the same if it went on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.results.metrics.intervals import correlation_factor
from testbed.results.metrics.window import Table, last_start_ns, steady_window
from testbed.results.records import QUEUE_FULL, RATE_LIMITED, TIMED_OUT

GROWTH_LIMIT = 0.01
_MIN_REQUESTS = 100
_BATCHES = 12
_SAMPLES_PER_BATCH = 200
# Student's t, one-sided 95%, with _BATCHES - 2 degrees of freedom.
_T_95 = 1.812


class Growth(NamedTuple):
    """Of the backlog, as a share of the arrival rate, with its standard error."""

    share: float
    error: float
    # The most that chance explains. A short run may happen to end on a burst, which its own error does not show.
    chance: float
    # How fast the queue alone grows, less what its error or chance explains.
    queued: float = 0.0


def steadiness(requests: Table) -> tuple[bool | None, Growth | None]:
    """True if the backlog surely grows by under 1% of the arrival rate, False if surely by more, else None."""
    due = np.sort(requests["due_ns"])
    due = due[due <= last_start_ns(requests)]
    if len(due) < 2 * _BATCHES or due[-1] == due[0]:
        return None, None
    window = steady_window(requests)
    # Load that is shed was not kept up with, so it stays in the backlog.
    shed = np.isin(requests["ending"], (QUEUE_FULL, RATE_LIMITED, TIMED_OUT))
    growth = _growth(due, requests["finish_ns"][~shed], window.from_ns)
    started = np.where(requests["admitted_ns"] >= 0, requests["admitted_ns"], requests["finish_ns"])
    queue = _growth(due, started[~shed], window.from_ns)
    growth = growth._replace(queued=queue.share - max(queue.error, queue.chance))
    if len(due) < _MIN_REQUESTS:
        return None, growth
    if window.long_enough and growth.share + _T_95 * growth.error < GROWTH_LIMIT:
        return True, growth
    if window.long_enough and _surely_grows(growth):
        return False, growth
    # A queue that grows shows overload even in a run too short to warm up.
    return False if _surely_grows(queue) else None, growth


def _surely_grows(growth: Growth) -> bool:
    return growth.share - max(_T_95 * growth.error, growth.chance) > GROWTH_LIMIT


def _growth(due_ns: NDArray[np.int64], left_ns: NDArray[np.int64], from_ns: float) -> Growth:
    """How fast the count of requests due but not yet left grows.

    The count is averaged over a few long batches and a line is fitted. Neighbouring batches may still be
    alike, so the standard error is widened by their autocorrelation.
    """
    times = np.linspace(from_ns, due_ns[-1], _BATCHES * _SAMPLES_PER_BATCH)
    backlog = np.searchsorted(due_ns, times, "right") - np.searchsorted(np.sort(left_ns), times, "right")
    means = backlog.reshape(_BATCHES, -1).mean(axis=1)
    centred = np.arange(_BATCHES) - (_BATCHES - 1) / 2
    slope = centred @ means / (centred @ centred)
    residuals = means - means.mean() - slope * centred
    error = np.sqrt(residuals @ residuals / (_BATCHES - 2) / (centred @ centred) * correlation_factor(residuals))
    arrivals_per_batch = np.count_nonzero(due_ns >= from_ns) / _BATCHES
    # A count of requests that come at random varies by about its square root.
    chance = 2 * np.sqrt(means.max()) / _BATCHES
    return Growth(*(float(each / arrivals_per_batch) for each in (slope, error, chance)))
