"""Turns the load settings into a workload at any rate."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from testbed.config.settings import (
    DEFAULT_INPUT_LEN,
    DEFAULT_NUM_PROMPTS,
    DEFAULT_OUTPUT_LEN,
    Settings,
    flag_name,
)
from testbed.config.units import MAX_NS, NS_PER_S
from testbed.errors import InputError
from testbed.workload.traces import read_trace
from testbed.workload.workload import Column, Workload


class LoadSource:
    """Checks the load settings and reads any trace, once for a whole study."""

    def __init__(self, settings: Settings) -> None:
        self.warnings: list[str] = []
        self._trace: Workload | None = None
        if settings.trace is not None:
            for name in ("input_len", "output_len", "shared_prefix_len", "burstiness"):
                if getattr(settings, name) != Settings.model_fields[name].default:
                    raise InputError(f"{flag_name(name)} conflicts with --trace, which sets it. Leave one out.")
            self._trace = read_trace(Path(settings.trace))
            if settings.num_prompts:
                if settings.num_prompts > len(self._trace):
                    self.warnings.append(f"The trace has only {len(self._trace)} requests, fewer than --num-prompts.")
                self._trace = self._trace.first(settings.num_prompts)
        else:
            settings = settings.but(
                input_len=settings.input_len or DEFAULT_INPUT_LEN,
                output_len=settings.output_len or DEFAULT_OUTPUT_LEN,
            )
            if settings.shared_prefix_len > (settings.input_len or 0):
                raise InputError(f"--shared-prefix-len must be at most --input-len, which is {settings.input_len}.")
        # The settings, with the defaults of a synthetic load filled in.
        self.settings = settings

    def workload(self, rate: float | None, seed: int, count: int | None = None) -> Workload:
        """At `rate` None, a trace keeps its own times and a synthetic load comes all at once.

        One seed gives the same random numbers at every rate, so runs of a sweep differ in rate alone.
        """
        if self._trace is not None:
            return _rescaled(self._trace, rate)
        settings = self.settings
        count = count or settings.num_prompts or DEFAULT_NUM_PROMPTS
        gaps = np.ones(count)
        if settings.burstiness != math.inf:
            gaps = np.random.default_rng(seed).gamma(settings.burstiness, 1 / settings.burstiness, count)
        gaps[0] = 0
        shared = settings.shared_prefix_len
        return Workload(
            arrival_ns=_clock(np.cumsum(gaps) * (NS_PER_S / (rate or math.inf))),
            input_tokens=np.full(count, settings.input_len, dtype=np.int64),
            output_tokens=np.full(count, settings.output_len, dtype=np.int64),
            prefixes=[((shared, 0),)] * count if shared else None,
        )


def _rescaled(trace: Workload, rate: float | None) -> Workload:
    if rate is None:
        return trace
    if trace.rate is None and rate != math.inf:
        raise InputError("--request-rate cannot rescale a trace whose requests all have the same time.")
    return replace(trace, arrival_ns=_clock(trace.arrival_ns * ((trace.rate or 0) / rate)))


def _clock(times_ns: NDArray[np.floating]) -> Column:
    if not times_ns[-1] <= MAX_NS:
        raise InputError("--request-rate is so low that the run would last over a century. Raise it.")
    return np.rint(times_ns).astype(np.int64)
