"""Runs one configuration at any rate and length, and says how far each limit is from being broken."""

import copy
import math
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from testbed.config.settings import Settings
from testbed.config.slo import parse_slos
from testbed.results.metrics.holding import KEEPING_UP, MAX_PRESSURE, judge_run, program_goodput_at, slo_name
from testbed.results.metrics.steadiness import GROWTH_LIMIT
from testbed.results.report.describe import requests_sent
from testbed.results.run_summary import RunSummary
from testbed.studies.backends.base import Backend, has_fleet
from testbed.studies.backends.model_error import EXACT, ModelError
from testbed.studies.backends.real import RealBackend
from testbed.studies.backends.simulated import SimBackend
from testbed.studies.runs import Reporter, Result, perform
from testbed.studies.search.answer import SloStatistics
from testbed.workload.source import LoadSource

# A search judges a limit on a mean, a maximum or a low percentile by at least so many programs.
_MIN_PROGRAMS = 100


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a run. It carries the partial run, so that it can still be stored."""

    def __init__(self, result: Result) -> None:
        self.result = result


@dataclass(frozen=True)
class ProbeResult:
    """The verdict on one run."""

    # 0 for an idle engine, which gets one request at a time.
    rate: float
    summary: RunSummary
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
    def worst_limit(self) -> str:
        """The name of the limit with the highest pressure."""
        return max(self.pressures, key=self.pressures.__getitem__)

    @property
    def limit_pressures(self) -> list[float]:
        """The pressures of all limits except keeping up."""
        return [pressure for name, pressure in self.pressures.items() if name != KEEPING_UP]

    @property
    def overloaded(self) -> bool:
        """Whether the engine fell behind. Its latencies then say only how long the run was."""
        return self.pressures[KEEPING_UP] > 0

    @property
    def requests(self) -> int:
        return requests_sent(self.summary)

    @property
    def goodput(self) -> float:
        """The goodput at the requested rate, which the arrivals of one run only come near."""
        return float(self.rate * self.summary["good_share"])

    @property
    def program_goodput(self) -> float:
        return program_goodput_at(self.summary, self.rate)

    @property
    def slo_statistics(self) -> SloStatistics:
        return {slo_name(verdict): verdict["value_ms"] for verdict in self.summary["slos"]}

    @property
    def tightest_limits(self) -> SloStatistics | None:
        """The tightest SLO limits that this run would meet, or None if it was overloaded."""
        if self.overloaded:
            return None
        return self.slo_statistics

    @property
    def steady_duration_s(self) -> float:
        """How long requests must keep arriving for the warm-up to be no more than its usual share."""
        window = self.summary["window"]
        if any("programs" in verdict for verdict in self.summary["slos"]):
            window = self.summary["program_window"]
        if not window:
            return 0
        return window["wanted_s"]

    @property
    def hit_share(self) -> float:
        """The share of the prompts' tokens that hit the prefix cache."""
        return (self.summary["cached_tokens"] or 0) / max(1, self.summary["total_input_tokens"])

    def requests_for_programs(self, min_programs: int) -> int:
        """Returns how many requests give a run so many programs that count, and each SLO on programs enough of them.

        Too few lack the long programs that decide a percentile. It is 0 if nothing calls for programs.
        """
        window = self.summary.get("program_window")
        if not window:
            return 0
        window_s = window["to_s"] - window["from_s"]
        growths = []
        if min_programs and self.summary["program_throughput"]:
            growths.append(min_programs / (self.summary["program_throughput"] * window_s))
        for verdict in self.summary["slos"]:
            if programs := verdict.get("programs"):
                (slo,) = parse_slos([verdict["slo"]])
                growths.append(max(_MIN_PROGRAMS, slo.samples_needed) / programs)
        if not growths:
            return 0
        return math.ceil(self.requests + self.rate * window_s * (max(growths) - 1))

    def why_infeasible(self) -> str:
        """Explains why this run, the nearest to holding, does not clearly hold."""
        summary = self.summary
        if summary["rejected"] or summary["failed"]:
            loss_warning = next(text for text in summary["warnings"] if "rejected" in text or " failed: " in text)
            if self.pressure >= MAX_PRESSURE or not summary["slos"]:
                return loss_warning
        for verdict in summary["slos"]:
            value_ms = verdict["value_ms"]
            if not verdict["met"] and value_ms and not self.overloaded:
                subject = f"At {self.rate:g} requests/s it" if self.rate else "Even an idle engine"
                return f"{subject} misses {slo_name(verdict)}: the tightest limit it meets is {value_ms:,.1f} ms."
        if self.holds:
            return f"At {self.rate:g} requests/s, no run was long enough for a clear verdict."
        return f"At {self.rate:g} requests/s the backlog keeps growing, so no limit holds for long."


class KeptRun(NamedTuple):
    """A run whose records are kept beside its verdict."""

    verdict: ProbeResult
    result: Result


@dataclass
class Probe:
    """Runs one configuration at chosen rates. Every run has the same random numbers, and none is made twice."""

    backend_name: str
    settings: Settings
    report: Reporter | None = None
    # Whether to keep the records of the fastest run that clearly held, and of the slowest of all.
    keeps_records: bool = False
    # The error of the cost model under which runs are simulated and judged.
    error: ModelError = EXACT
    # So many requests fill the caches before each run at a rate.
    lead_in: int = 0
    # Whether a trace with arrival times also ends once it cannot meet its SLOs. Its statistics are then of a part.
    gives_up_on_traces: bool = False

    def __post_init__(self) -> None:
        """Starts the back end. Raises `InputError`."""
        self.source = LoadSource(self.settings)
        self._closing = ExitStack()
        self._exact_backend = self._start_backend()
        self.backend = self._backend_under(self.error)
        self._forget_runs()

    def close(self) -> None:
        """Stops any processes that the back end started."""
        self._closing.close()

    @property
    def runs(self) -> list[ProbeResult]:
        return list(self._runs.values())

    def reseeded(self, offset: int) -> "Probe":
        """Returns a probe of the same back end, with other requests."""
        probe = copy.copy(self)
        probe.settings = self.settings.replace(seed=self.settings.seed + offset)
        probe.source = LoadSource(probe.settings)
        probe._forget_runs()
        return probe

    def under(self, error: ModelError) -> "Probe":
        """Returns a probe of the same deployment and requests, under another error of the cost model."""
        probe = copy.copy(self)
        probe.error = error
        probe.backend = self._backend_under(error)
        probe._forget_runs()
        return probe

    def __call__(self, rate: float, requests: int) -> ProbeResult:
        """Runs at `rate` rounded to four digits."""
        return self.run_exactly(float(f"{rate:.4g}"), requests)

    def run_exactly(self, rate: float, requests: int) -> ProbeResult:
        """Runs at `rate`, without rounding it."""
        requests = self._run_length(requests)
        key = (rate, requests)
        if key not in self._runs:
            result = self._perform(rate, requests, trim=not self.source.timed)
            self._runs[key] = self._judge(rate, result)
            if self.keeps_records:
                self._keep(KeptRun(self._runs[key], result))
        return self._runs[key]

    def run_idle(self, requests: int) -> ProbeResult:
        """Runs one request at a time. No rate gives lower latencies."""
        result = self._perform(math.inf, self._run_length(requests), max_concurrency=1)
        verdict = self._judge(0.0, result)
        return ProbeResult(0.0, verdict.summary, verdict.pressures | {KEEPING_UP: -1.0}, clear=True)

    def saturation_rate(self, requests: int) -> float:
        """Returns the requests completed per second when all are sent at once."""
        return self._perform(math.inf, requests).summary["request_throughput"] or 0.0

    def _forget_runs(self) -> None:
        self.requests_sent = 0
        self.best_run: KeptRun | None = None
        self.slowest_run: KeptRun | None = None
        self._runs: dict[tuple[float, int], ProbeResult] = {}

    def _start_backend(self) -> Backend:
        settings = self.settings
        if self.backend_name == "sim":
            return SimBackend(settings)
        if settings.url or settings.launch:
            from testbed.studies.backends.remote import RemoteBackend

            return self._closing.enter_context(closing(RemoteBackend(settings)))
        if has_fleet(settings):
            from testbed.studies.backends.real_fleet import RealFleetBackend

            return self._closing.enter_context(closing(RealFleetBackend(settings)))
        return self._closing.enter_context(closing(RealBackend(settings)))

    def _backend_under(self, error: ModelError) -> Backend:
        backend = self._exact_backend
        if error.is_exact:
            return backend
        assert isinstance(backend, SimBackend)
        return backend.scaled(error.step_factor, error.front_end_factor)

    def _run_length(self, requests: int) -> int:
        """Returns `requests`, except that a trace with arrival times is run whole."""
        if self.source.trace and self.source.timed:
            return len(self.source.trace.workload)
        return requests

    def _perform(self, rate: float, requests: int, **changes: Any) -> Result:
        settings = self.source.settings.replace(num_prompts=requests, **changes)
        has_rate = rate < math.inf
        lead_in = self.lead_in if has_rate else 0
        stop_early = has_rate and (self.gives_up_on_traces or not self.source.timed)
        result = perform(self.backend, self.source, settings, rate, self.report, stop_early=stop_early, lead_in=lead_in)
        if result.summary["partial"]:
            raise Interrupted(result)
        self.last_result = result
        self.requests_sent += len(result.records.requests["id"])
        return result

    def _judge(self, rate: float, result: Result) -> ProbeResult:
        summary = self.error.applied_to(result.summary)
        pressures, clear = judge_run(summary, rate)
        if result.stopped_early and max(pressures.values()) <= 0:
            pressures[KEEPING_UP] = GROWTH_LIMIT
        return ProbeResult(rate, summary, pressures, clear or result.stopped_early)

    def _keep(self, run: KeptRun) -> None:
        if run.verdict.holds and (self.best_run is None or _evidence(run) > _evidence(self.best_run)):
            self.best_run = run
        if self.slowest_run is None or run.verdict.rate < self.slowest_run.verdict.rate:
            self.slowest_run = run


def _evidence(run: KeptRun) -> tuple[bool, int, float]:
    """Returns a sort key for runs that hold: clear ones are best, then longer ones, then faster ones."""
    return run.verdict.clear, run.verdict.requests, run.verdict.rate
