"""When synthetic requests come: Gamma gaps, on a clock that runs faster where the rate is higher."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.config.settings import Settings, flag_name
from testbed.config.units import MAX_NS, NS_PER_S, delay_ns
from testbed.errors import InputError
from testbed.workload.workload import Column

Floats = NDArray[np.floating]
_SEGMENTS_PER_CYCLE = 512
_MAX_CYCLES = 4000


class _RateShape(NamedTuple):
    """The rate over a run, as a step function."""

    # From 0 at the run's start to 1 at its end.
    edges: Floats
    # The multiple of --request-rate between each edge and the next.
    factors: Floats


class Arrivals:
    """Draws the arrival times of a synthetic load. Its constructor raises `InputError`."""

    def __init__(self, settings: Settings) -> None:
        self._burstiness = settings.burstiness
        self._duration_ns = delay_ns(settings.duration)
        self._shape = _rate_shape(settings, self._duration_ns)
        self.mean_factor = float(np.diff(self._shape.edges) @ self._shape.factors)

    def times_ns(self, rate: float, seed: int, num_conversations: int, mean_turns: float, num_requests: int) -> Column:
        """Returns when each conversation starts, with the first at 0. `rate` counts requests."""
        gaps = np.ones(num_conversations)
        if self._burstiness != math.inf:
            gaps = np.random.default_rng(seed).gamma(self._burstiness, 1 / self._burstiness, num_conversations)
        gaps[0] = 0
        # An absurdly low rate overflows, and `round_times_ns` refuses it.
        with np.errstate(invalid="ignore", over="ignore"):
            times_ns: Floats = np.cumsum(gaps) * (mean_turns * NS_PER_S / rate)
        if len(self._shape.factors) > 1:
            span_ns = self._duration_ns or num_requests * NS_PER_S / rate / self.mean_factor
            times_ns = self._apply_shape(times_ns, span_ns)
        return round_times_ns(times_ns)

    def _apply_shape(self, flat_times_ns: Floats, span_ns: float) -> Floats:
        """Maps times at a flat rate to times at the shaped one. Its last factor holds beyond the run's end."""
        edges, factors = self._shape
        flat_edges_ns = np.cumsum([0, *np.diff(edges) * factors]) * span_ns
        beyond_ns = np.maximum(0, flat_times_ns - flat_edges_ns[-1]) / factors[-1]
        return np.interp(flat_times_ns, flat_edges_ns, edges * span_ns) + beyond_ns


def round_times_ns(times_ns: Floats) -> Column:
    """Rounds rising times to whole nanoseconds. Raises `InputError` if the last is out of range, or not a number."""
    if not times_ns[-1] <= MAX_NS:
        raise InputError("--request-rate is so low that the run would last over a century. Raise it.")
    return np.rint(times_ns).astype(np.int64)


def _rate_shape(settings: Settings, duration_ns: int) -> _RateShape:
    def share_of_run(name: str, default: float) -> float:
        if not settings.changed(name):
            return default
        if not duration_ns:
            raise InputError(f"{flag_name(name)} needs --duration, to say how long the run is.")
        return delay_ns(getattr(settings, name)) / duration_ns

    peak = settings.peak_factor
    if settings.rate_shape == "flat":
        return _RateShape(np.array([0.0, 1.0]), np.ones(1))
    if settings.rate_shape == "spike":
        start = share_of_run("spike_at", 0.4)
        if start >= 1:
            raise InputError(f"--spike-at {settings.spike_at} is not within --duration {settings.duration}.")
        end = min(1, start + share_of_run("spike_length", 0.1))
        return _RateShape(np.array([0, start, end, 1]), np.array([1, peak, 1]))
    cycles = 1 / share_of_run("day_length", 1)
    if cycles > _MAX_CYCLES:
        raise InputError(f"--day-length gives over {_MAX_CYCLES:,} cycles in --duration. Raise it.")
    edges = np.linspace(0, 1, _SEGMENTS_PER_CYCLE * math.ceil(cycles) + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    heights = middles if settings.rate_shape == "ramp" else (1 - np.cos(2 * np.pi * cycles * middles)) / 2
    return _RateShape(edges, 1 + (peak - 1) * heights)
