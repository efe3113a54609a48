"""When synthetic requests come: Gamma gaps, on a clock that runs faster where the rate is higher."""

import math

import numpy as np
from numpy.typing import NDArray

from testbed.config.settings import Settings, flag_name
from testbed.config.units import MAX_NS, NS_PER_S, delay_ns
from testbed.errors import InputError
from testbed.workload.workload import Column

Floats = NDArray[np.floating]
_PIECES_PER_CYCLE = 512
_MAX_CYCLES = 4000


class Arrivals:
    def __init__(self, settings: Settings) -> None:
        """Raises `InputError`."""
        self._burstiness = settings.burstiness
        self._duration_ns = delay_ns(settings.duration)
        # The rate's multiples between edges that run from 0 to 1 over the run.
        self._edges, self._factors = _shape(settings, self._duration_ns)
        self.mean_factor = float(np.diff(self._edges) @ self._factors)

    def times_ns(self, rate: float, seed: int, count: int, requests_each: float, requests: int) -> Column:
        """The starts of `count` conversations, in a run of so many `requests`. The first is at 0."""
        gaps = np.ones(count)
        if self._burstiness != math.inf:
            gaps = np.random.default_rng(seed).gamma(self._burstiness, 1 / self._burstiness, count)
        gaps[0] = 0
        # An absurdly low rate overflows, and `round_times_ns` refuses it.
        with np.errstate(invalid="ignore", over="ignore"):
            times_ns = np.cumsum(gaps) * (requests_each * NS_PER_S / rate)
        if len(self._factors) > 1:
            span_ns = self._duration_ns or requests * NS_PER_S / rate / self.mean_factor
            reached_ns = np.cumsum([0, *np.diff(self._edges) * self._factors]) * span_ns
            beyond_ns = np.maximum(0, times_ns - reached_ns[-1]) / self._factors[-1]
            times_ns = np.interp(times_ns, reached_ns, self._edges * span_ns) + beyond_ns
        return round_times_ns(times_ns)


def round_times_ns(times_ns: Floats) -> Column:
    if not times_ns[-1] <= MAX_NS:
        raise InputError("--request-rate is so low that the run would last over a century. Raise it.")
    return np.rint(times_ns).astype(np.int64)


def _shape(settings: Settings, duration_ns: int) -> tuple[Floats, Floats]:
    def share_of_run(name: str, default: float) -> float:
        if not settings.changed(name):
            return default
        if not duration_ns:
            raise InputError(f"{flag_name(name)} needs --duration, to say how long the run is.")
        return delay_ns(getattr(settings, name)) / duration_ns

    peak = settings.peak_factor
    if settings.rate_shape == "flat":
        return np.array([0.0, 1.0]), np.ones(1)
    if settings.rate_shape == "spike":
        start = share_of_run("spike_at", 0.4)
        if start >= 1:
            raise InputError(f"--spike-at {settings.spike_at} is not within --duration {settings.duration}.")
        return np.array([0, start, min(1, start + share_of_run("spike_length", 0.1)), 1]), np.array([1, peak, 1])
    cycles = 1 / share_of_run("day_length", 1)
    if cycles > _MAX_CYCLES:
        raise InputError(f"--day-length gives over {_MAX_CYCLES:,} cycles in --duration. Raise it.")
    edges = np.linspace(0, 1, _PIECES_PER_CYCLE * math.ceil(cycles) + 1)
    middles = (edges[1:] + edges[:-1]) / 2
    heights = middles if settings.rate_shape == "ramp" else (1 - np.cos(2 * np.pi * cycles * middles)) / 2
    return edges, 1 + (peak - 1) * heights
