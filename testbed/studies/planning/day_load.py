"""A load that changes over hours: its rate in each minute, and the peak for which the planner sizes a fixed fleet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from testbed.config.groups.load import shares_of
from testbed.config.settings import Settings
from testbed.config.units import NS_PER_S, delay_ns
from testbed.errors import InputError
from testbed.studies.planning.layouts import LINK_SETTINGS, first_settings
from testbed.studies.planning.stretch import request_weights
from testbed.studies.tuning.goal import Goal
from testbed.studies.tuning.holdout import Selection
from testbed.studies.tuning.space import Values
from testbed.workload.arrivals import Floats
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

MINUTE_NS = 60 * NS_PER_S
MIN_TRACE_HOURS = 2
MAX_DAYS = 31
# The settings of the autoscaler that the user may give. The plan derives the others.
AUTOSCALER_TIMES = ("cold_start", "autoscale_interval", "scale_down_delay")
_SHAPE_SETTINGS = ("rate_shape", "peak_factor", "day_length")
_MAX_MINUTES = MAX_DAYS * 24 * 60
_MIN_CYCLE_MINUTES = 10
# The busiest stretch of a trace lasts this long, unless that gives it too few or too many requests.
_STRETCH_MINUTES = 10
_MIN_STRETCH_MINUTES = 3
_MIN_STRETCH_REQUESTS = 2000
_MAX_STRETCH_REQUESTS = 20_000
# A stretch starts with no conversation under way, so it must last several times as long as one.
_STRETCH_CONVERSATIONS = 4


@dataclass(frozen=True)
class DayLoad:
    """The load of a plan for a day."""

    # As the user gave them.
    settings: Settings
    # The requests per second in each minute.
    request_rates: Floats
    # The same, with each request of a trace weighed by its length beside those of the busiest stretch.
    loads: Floats
    # The rate for which the fixed fleet is sized: the cycle's peak, or the mean of the busiest stretch.
    sized_rate: float
    # Only for a trace: its requests at the planned rate, and the minutes of its busiest stretch.
    workload: Workload | None = None
    stretch: range | None = None

    @property
    def mean_rate(self) -> float:
        if self.workload is None:
            return float(self.request_rates.mean())
        return self.workload.rate or 0

    @property
    def million_tokens_per_hour(self) -> float:
        """Of a trace."""
        assert self.workload is not None
        return 3600 * self.mean_rate * float((self.workload.input_tokens + self.workload.output_tokens).mean()) / 1e6

    @property
    def peak_load(self) -> float:
        """The load of the busiest minute that the fixed fleet was simulated on."""
        if self.stretch is None:
            return self.sized_rate
        return float(self.loads[self.stretch].max())

    @property
    def given(self) -> Values:
        """The parsed settings that `peak_values` leaves out or changes."""
        names = (*_SHAPE_SETTINGS, *AUTOSCALER_TIMES, "request_rate", "trace_part", "num_prompts")
        return {name: getattr(self.settings, name) for name in names}

    def peak_values(self, values: Mapping[str, Any]) -> Values:
        """Returns a plan's values with the peak as their whole load."""
        peak = _without(values, (*_SHAPE_SETTINGS, *AUTOSCALER_TIMES)) | {"request_rate": self.sized_rate}
        if self.stretch is None:
            return peak
        selection, _ = self.select(self.stretch)
        return _without(peak | selection, ("num_prompts",))

    def select(self, minutes: range) -> tuple[Selection, float | None]:
        """Returns the settings that select some minutes of the trace, and the rate of the requests in them."""
        assert self.workload is not None
        rows = _rows_of(self.workload, minutes)
        uncut = LoadSource(self.settings.replace(num_prompts=None)).trace
        assert uncut
        low, high = shares_of(self.settings.trace_part or "0:1")
        part = ":".join(f"{share:.9f}" for share in np.interp(rows, (0, len(uncut.workload)), (low, high)))
        selected = self.workload.between(*rows)
        return {"trace_part": part, "num_prompts": None}, selected.rate if len(selected) else None


def day_load(values: Mapping[str, Any]) -> DayLoad | None:
    """Returns the day of `--rate-shape daily` or of a trace of hours, or None for other loads. Raises `InputError`."""
    if not (values.get("trace") is not None or values.get("rate_shape")):
        return None
    # Without an autoscaler, its times would be refused as having no effect.
    settings = first_settings(_without(values, (*AUTOSCALER_TIMES, *LINK_SETTINGS)))
    times = {name: values[name] for name in AUTOSCALER_TIMES if name in values}
    settings = settings.overridden(times, AUTOSCALER_TIMES, "The autoscaler", allow_idle=True)
    if settings.rate_shape not in ("flat", "daily"):
        raise InputError(
            f"--rate-shape {settings.rate_shape} does not apply to `testbed plan`, which takes daily. "
            "Or give the peak as --request-rate."
        )
    source = LoadSource(settings.replace(day_length=None))
    rate = Goal.of(settings).rate
    if source.timed:
        return _trace_day(settings, source.workload(rate, settings.seed))
    if settings.rate_shape == "daily" and rate:
        return _cosine_day(settings, rate)
    return None


def _cosine_day(settings: Settings, rate: float) -> DayLoad:
    """Returns one cycle from `--request-rate` to `--peak-factor` times it and back, as `testbed sim` has it."""
    minutes = round(delay_ns(settings.day_length or "24h") / MINUTE_NS)
    if not _MIN_CYCLE_MINUTES <= minutes <= _MAX_MINUTES:
        raise InputError(f"--day-length is from {_MIN_CYCLE_MINUTES} minutes to {MAX_DAYS} days in `testbed plan`.")
    heights = (1 - np.cos(2 * np.pi * (np.arange(minutes) + 0.5) / minutes)) / 2
    rates = rate * (1 + (settings.peak_factor - 1) * heights)
    return DayLoad(settings, rates, rates, sized_rate=rate * max(1, settings.peak_factor))


def _trace_day(settings: Settings, workload: Workload) -> DayLoad | None:
    span_minutes = workload.arrival_ns[-1] / MINUTE_NS
    # A log of so many hours ends a little before the last of them does.
    if not 0.98 * 60 * MIN_TRACE_HOURS <= span_minutes <= _MAX_MINUTES:
        return None
    minute = workload.arrival_ns // MINUTE_NS
    requests = np.bincount(minute).astype(float)
    work = np.bincount(minute, request_weights(workload, workload)).astype(float)
    # A log that runs a few seconds over the hour has no further hour.
    if len(work) % 60 == 1 and work[-1] <= work[:-1].max():
        requests = requests[:-1]
        work = work[:-1]
    length = min(len(work), _stretch_minutes(workload, requests))
    stretch = _busiest_stretch(work, length, _longest_wait_minutes(workload))
    busiest = workload.between(*_rows_of(workload, stretch))
    if busiest.rate is None:
        stretch = range(len(requests))
        busiest = workload
    loads = np.bincount(minute, request_weights(workload, busiest))[: len(work)] / 60
    return DayLoad(settings, requests / 60, loads, busiest.rate or 0, workload, stretch)


def _stretch_minutes(workload: Workload, requests: Floats) -> int:
    """Returns the length of the stretch to size on, given the requests in each minute."""
    per_minute = _sums(requests, _STRETCH_MINUTES).max() / _STRETCH_MINUTES
    minutes = np.clip(_STRETCH_MINUTES, _MIN_STRETCH_REQUESTS / per_minute, _MAX_STRETCH_REQUESTS / per_minute)
    paused_minutes = np.quantile(workload.earliest_ns() - workload.arrival_ns, 0.9) / MINUTE_NS
    return math.ceil(max(_MIN_STRETCH_MINUTES, minutes, _STRETCH_CONVERSATIONS * paused_minutes))


def _longest_wait_minutes(workload: Workload) -> float:
    """Returns how long the SLOs let a request queue, at the most."""
    limits = workload.tightest_limits()
    return min(filter(None, (limits.ttft_ns, limits.e2e_ns)), default=0) / MINUTE_NS


def _busiest_stretch(work: Floats, length: int, wait_minutes: float) -> range:
    """Returns `length` minutes around those that need the fastest service.

    Work that comes within some minutes must be done in those and the wait, so under a tight SLO the highest burst
    decides, and under a loose one a long plateau does.
    """
    widths = {*(2**power for power in range(length.bit_length())), length}
    width = max(sorted(widths), key=lambda width: _sums(work, width).max() / (width + wait_minutes))
    start = int(np.argmax(_sums(work, width)))
    earliest = max(0, start + width - length)
    first = earliest + int(np.argmax(_sums(work, length)[earliest : start + 1]))
    return range(first, first + length)


def _sums(by_minute: Floats, width: int) -> Floats:
    """Returns the sum over each run of `width` minutes."""
    sums: Floats = sliding_window_view(by_minute, width).sum(axis=1)
    return sums


def _rows_of(workload: Workload, minutes: range) -> tuple[int, int]:
    start, end = np.searchsorted(workload.arrival_ns, [minutes.start * MINUTE_NS, minutes.stop * MINUTE_NS])
    return int(start), int(end)


def _without(values: Mapping[str, Any], names: tuple[str, ...]) -> Values:
    return {name: value for name, value in values.items() if name not in names}
