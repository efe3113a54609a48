"""Runs one configuration at any rate and length, and says how far each limit is from being broken."""

import copy
import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from testbed.config.settings import Settings
from testbed.results.metrics.holding import KEEPING_UP, judge_run
from testbed.results.metrics.steadiness import GROWTH_LIMIT
from testbed.results.report.describe import requests_sent
from testbed.studies.backends.base import Backend, RealBackend, has_fleet
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.runs import Reporter, Result, perform
from testbed.workload.source import LoadSource


class Interrupted(KeyboardInterrupt):
    def __init__(self, result: Result) -> None:
        self.result = result


@dataclass(frozen=True)
class ProbeResult:
    """One run."""

    rate: float
    summary: dict[str, Any]
    # For each SLO the logarithm of its statistic over its limit, and a like figure for keeping up. Above 0 it fails.
    pressures: dict[str, float]
    # Whether a longer run would surely give the same verdict.
    clear: bool

    @property
    def holds(self) -> bool:
        return self.pressure <= 0

    @property
    def pressure(self) -> float:
        return max(self.pressures.values())

    @property
    def overloaded(self) -> bool:
        """Then its latencies say only how long the run was."""
        return self.pressures[KEEPING_UP] > 0

    @property
    def requests(self) -> int:
        return requests_sent(self.summary)

    @property
    def goodput(self) -> float:
        """At the rate asked for, which the arrivals of one run only come near."""
        return float(self.rate * self.summary["good_share"])


@dataclass
class Probe:
    """Every run has the same random numbers, and none is made twice."""

    backend_name: str
    settings: Settings
    # Multiplies the statistics of a metric, or under "" of all others, before they are judged.
    factors: Mapping[str, float] = field(default_factory=dict)
    report: Reporter | None = None
    # Whether to keep the records of the fastest run that clearly held, and of the slowest of all.
    keeps: bool = False

    def __post_init__(self) -> None:
        """Raises `InputError`."""
        self.source = LoadSource(self.settings)
        self._closing = ExitStack()
        self.backend = self._start()
        self.sent = 0
        self.kept: dict[str, tuple[ProbeResult, Result]] = {}
        self._points: dict[tuple[float, int], ProbeResult] = {}

    def close(self) -> None:
        """Stops any processes that it started."""
        self._closing.close()

    @property
    def points(self) -> list[ProbeResult]:
        return list(self._points.values())

    def reseeded(self, offset: int) -> "Probe":
        """The same back end, with other requests."""
        other = copy.copy(self)
        other.settings = self.settings.replace(seed=self.settings.seed + offset)
        other.source, other.sent, other.kept, other._points = LoadSource(other.settings), 0, {}, {}
        return other

    def length(self, wanted: int) -> int:
        """A trace with its own times is run whole."""
        return len(self.source.trace.workload) if self.source.trace and self.source.timed else wanted

    def __call__(self, rate: float, requests: int) -> ProbeResult:
        """At the rate rounded to four digits."""
        return self.exactly(float(f"{rate:.4g}"), requests)

    def exactly(self, rate: float, requests: int) -> ProbeResult:
        requests = self.length(requests)
        if (key := (rate, requests)) not in self._points:
            result = self._run(rate, requests, trim=not self.source.timed)
            self._points[key] = point = self._judge(rate, result)
            if self.keeps:
                self._keep(point, result)
        return self._points[key]

    def idle(self, requests: int) -> ProbeResult:
        """One request at a time: no rate gives lower latencies."""
        result = self._run(math.inf, self.length(requests), max_concurrency=1)
        point = self._judge(0.0, result)
        return ProbeResult(0.0, point.summary, point.pressures | {KEEPING_UP: -1.0}, True)

    def saturation_rate(self, requests: int) -> float:
        """Requests completed per second when all are sent at once."""
        return self._run(math.inf, requests).summary["request_throughput"] or 0.0

    def _start(self) -> Backend:
        if self.backend_name == "sim":
            return SimBackend(self.settings)
        if not (self.settings.url or self.settings.launch):
            if not has_fleet(self.settings):
                return self._closing.enter_context(closing(RealBackend(self.settings)))
            from testbed.studies.backends.real_fleet import RealFleetBackend

            return self._closing.enter_context(closing(RealFleetBackend(self.settings)))
        from testbed.studies.backends.remote import RemoteBackend

        return self._closing.enter_context(closing(RemoteBackend(self.settings)))

    def _run(self, rate: float, requests: int, **changes: Any) -> Result:
        settings = self.source.settings.replace(num_prompts=requests, **changes)
        result = perform(
            self.backend, self.source, settings, rate, self.report, impatient=not self.factors and rate < math.inf
        )
        if result.summary["partial"]:
            raise Interrupted(result)
        self.last = result
        self.sent += len(result.records.requests["id"])
        return result

    def _judge(self, rate: float, result: Result) -> ProbeResult:
        pressures, clear = judge_run(result.summary, rate, self.factors)
        if result.stopped_early and max(pressures.values()) <= 0:
            pressures[KEEPING_UP] = GROWTH_LIMIT
        return ProbeResult(rate, result.summary, pressures, clear or result.stopped_early)

    def _keep(self, point: ProbeResult, result: Result) -> None:
        def merit(own: ProbeResult) -> tuple[bool, int, float]:
            return own.clear, own.requests, own.rate

        if point.holds and ("best" not in self.kept or merit(point) > merit(self.kept["best"][0])):
            self.kept["best"] = point, result
        if "slowest" not in self.kept or point.rate < self.kept["slowest"][0].rate:
            self.kept["slowest"] = point, result
