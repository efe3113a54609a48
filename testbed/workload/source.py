"""Turns the load settings into a workload at any rate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from testbed.config.distributions import MAX_TOKENS, lognormal_sigma, parse_pauses
from testbed.config.groups.load import DEFAULT_NUM_PROMPTS, MAX_REQUESTS
from testbed.config.settings import CONTENT_SETTINGS, Settings, definitions, flag_name
from testbed.config.slo import Slo, parse_slos
from testbed.config.tenants import Tenant, parse_tenants
from testbed.config.units import NS_PER_S, delay_ns
from testbed.errors import InputError, choices_hint
from testbed.policy.request import Limits
from testbed.workload.adapters import check_adapters, with_adapters
from testbed.workload.arrivals import Arrivals, round_times_ns
from testbed.workload.draws import Stream, draw, generator, pick
from testbed.workload.synthetic import Synthetic, content_settings
from testbed.workload.trace import Trace
from testbed.workload.workload import Workload

# The trace read last, under its file's state and the settings that say how. A study asks for it many times.
_last_trace: dict[str, Trace] = {}


class LoadSource:
    """Checks the load settings and reads any trace, once for all rates and seeds."""

    def __init__(self, settings: Settings) -> None:
        self.warnings: list[str] = []
        self.tenants = parse_tenants(settings)
        self.trace: Trace | None = None
        self._slos = parse_slos(settings.slo)
        self._shares = [tenant.share or 1.0 for tenant in self.tenants] or [1.0]
        if len({tenant.share is None for tenant in self.tenants}) > 1:
            raise InputError("--tenant: give every tenant a share, or none for equal shares.")
        if settings.duration and settings.num_prompts:
            raise InputError("--duration and --num-prompts each say how long the run is. Leave one out.")
        if settings.trace is None:
            self._synthetic = Synthetic(settings, [tenant.load for tenant in self.tenants] or [{}], self._shares)
            content = content_settings(settings, {})
            if not self.tenants:
                settings = settings.replace(input_len=content["input_len"], output_len=content["output_len"])
        else:
            self.trace = self._read_trace(settings)
        self._arrivals = Arrivals(settings)
        # The settings, with the lengths of a synthetic load filled in.
        self.settings = settings

    @property
    def timed(self) -> bool:
        """Whether the requests bring their own times."""
        return self.trace is not None and self.trace.timed

    def with_recorded_concurrency(self) -> "LoadSource":
        """Returns this load under its trace's own limit on open requests, unless a flag sets the pace."""
        settings = self.settings
        is_paced = settings.request_rate or settings.max_concurrency or settings.find_capacity
        if (trace := self.trace) and trace.max_concurrency and not is_paced:
            return LoadSource(settings.replace(max_concurrency=trace.max_concurrency, in_batches=trace.in_batches))
        return self

    def check_rate(self, rate: float | None) -> None:
        """Raises `InputError` if the settings need another kind of rate."""
        at_once = rate == math.inf or (rate is None and not self.timed)
        if self.settings.in_batches and not at_once:
            raise InputError("--in-batches decides when requests leave, so --request-rate must be inf.")
        if at_once:
            for name in ("burstiness", "rate_shape", "duration", "trim"):
                if self.settings.changed(name) and not (name == "trim" and self.settings.max_concurrency):
                    raise InputError(f"{flag_name(name)} goes by the arrivals, so it needs a finite --request-rate.")

    def workload(self, rate: float | None, seed: int, count: int | None = None) -> Workload:
        """At `rate` None, a trace keeps its own times and any other load comes all at once.

        One seed gives the same random numbers at every rate, so runs of a sweep differ in rate alone.
        """
        duration_ns = delay_ns(self.settings.duration)
        if self.trace is not None:
            rows, count = self.trace.workload, count or self.settings.num_prompts or len(self.trace.workload)
            workload = self._paced(
                self._from_trace(rows.first(count) if self.timed else rows.repeated(count), seed), rate, seed
            )
        elif duration_ns and rate:
            workload = self._lasting(duration_ns, rate, seed)
        else:
            count = count or self.settings.num_prompts or DEFAULT_NUM_PROMPTS
            workload = self._paced(self._synthetic.requests(seed, count), rate, seed)
        if duration_ns:
            workload = workload.first(int(np.searchsorted(workload.arrival_ns, duration_ns)))
        return self._with_terms(workload, seed)

    def sample(self, seed: int, count: int) -> Workload:
        """Up to `count` requests of this kind, all at once and each by itself."""
        own = self.trace.workload.first(count) if self.trace else self._synthetic.requests(seed, count)
        return Workload(np.zeros(len(own), np.int64), own.input_tokens, own.output_tokens)

    def _read_trace(self, settings: Settings) -> Trace:
        for tenant in self.tenants:
            if tenant.load:
                raise InputError(f"--tenant {tenant.name}: {min(tenant.load)} conflicts with --trace, which sets it.")
        _refuse(settings, [name for name in ("workload", *CONTENT_SETTINGS) if name != "think_time"])
        trace = _cached_trace(settings)
        self.warnings += trace.warnings
        check_adapters(trace.workload, settings)
        if trace.workload.pause_ns is None:
            _refuse(settings, ["think_time"])
        if trace.timed:
            _refuse(settings, ["burstiness", "rate_shape"])
        if names := trace.workload.tenant_names:
            for tenant in self.tenants:
                if tenant.name not in names:
                    hint = choices_hint(tenant.name, names[:20])
                    raise InputError(f"--tenant {tenant.name}: the trace has no such tenant. {hint}")
                if tenant.share is not None:
                    raise InputError(f"--tenant {tenant.name}: share conflicts with --trace, which names tenants.")
        if (settings.num_prompts or 0) > len(trace.workload):
            outcome = "fewer than --num-prompts" if trace.timed else "so they are repeated, as new conversations"
            self.warnings.append(f"The trace has only {len(trace.workload)} requests, {outcome}.")
        if trace.timed:
            return trace._replace(workload=trace.workload.first(settings.num_prompts or len(trace.workload)))
        return trace

    def _from_trace(self, workload: Workload, seed: int) -> Workload:
        settings, openers = self.settings, workload.openers
        if settings.max_tokens:
            outputs = np.minimum(workload.output_tokens, settings.max_tokens)
            workload = replace(workload, output_tokens=outputs, max_tokens=np.full(len(workload), settings.max_tokens))
        if settings.think_time:
            pauses = draw(parse_pauses(settings.think_time), generator(seed, Stream.PAUSE), len(workload))
            workload = replace(workload, pause_ns=np.where(openers, -1, pauses))
        if workload.tenant is None:
            workload = replace(workload, tenant=pick(self._shares, seed, len(workload))[np.cumsum(openers) - 1])
        return workload

    def _paced(self, workload: Workload, rate: float | None, seed: int) -> Workload:
        if rate is None:
            return workload
        if self.timed or rate == math.inf:
            if workload.rate is None and rate != math.inf:
                raise InputError("--request-rate cannot rescale a trace whose requests all have the same time.")
            return replace(workload, arrival_ns=round_times_ns(workload.arrival_ns * ((workload.rate or 0) / rate)))
        conversation = np.cumsum(workload.openers) - 1
        count = int(conversation[-1]) + 1
        turns = self._synthetic.mean_turns if self.trace is None else len(workload) / count
        return replace(
            workload, arrival_ns=self._arrivals.times_ns(rate, seed, count, turns, len(workload))[conversation]
        )

    def _lasting(self, duration_ns: int, rate: float, seed: int) -> Workload:
        """More than enough requests."""
        expected = rate * self._arrivals.mean_factor * duration_ns / NS_PER_S
        while expected <= MAX_REQUESTS:
            expected = 1.05 * expected + 100
            workload = self._paced(self._synthetic.requests(seed, int(expected)), rate, seed)
            if workload.arrival_ns[-1] >= duration_ns:
                return workload
            expected *= 1.5
        raise InputError(f"--duration at {rate:g} requests/s makes over {MAX_REQUESTS:,} requests. Lower one of them.")

    def _with_terms(self, workload: Workload, seed: int) -> Workload:
        """Adds what policies know of a request besides its content."""
        sigma = lognormal_sigma(self.settings.prediction_error)
        guesses = workload.output_tokens * generator(seed, Stream.PREDICTION).lognormal(0, sigma, len(workload))
        names = workload.tenant_names or tuple(tenant.name for tenant in self.tenants)
        known = {tenant.name: tenant for tenant in self.tenants}
        tenants: list[Tenant | None] = [known.get(name) for name in names]
        priority = workload.priority
        for index, tenant in enumerate(tenants):
            if tenant and tenant.priority is not None:
                priority = np.where(workload.tenant == index, tenant.priority, 0 if priority is None else priority)
        adapters = [tenant.adapter if tenant else None for tenant in tenants]
        return replace(
            with_adapters(workload, list(self.settings.lora_modules or ()), adapters, seed),
            predicted_tokens=np.clip(np.rint(guesses), 1, MAX_TOKENS).astype(np.int64),
            priority=priority,
            tenant=workload.tenant if names else None,
            tenant_names=names,
            limits=tuple(_limits((tenant and tenant.slos) or self._slos) for tenant in tenants or [None]),
        )


def _cached_trace(settings: Settings) -> Trace:
    from testbed.workload.traces import read_trace

    try:
        status = (path := Path(settings.trace or "").absolute()).stat()
    except (OSError, ValueError):
        return read_trace(settings)
    how = [getattr(settings, name) for name, _, flag in definitions() if flag.group == "Trace"]
    key = repr([path, status.st_ino, status.st_size, status.st_ctime_ns, how])
    if key not in _last_trace:
        _last_trace.clear()
        _last_trace[key] = read_trace(settings)
    return _last_trace[key]


def _refuse(settings: Settings, names: Sequence[str]) -> None:
    for name in names:
        if settings.changed(name):
            raise InputError(f"{flag_name(name)} conflicts with --trace, which sets it. Leave one out.")


def _limits(slos: Sequence[Slo]) -> Limits:
    def tightest(*metrics: str) -> int | None:
        return min((slo.limit_ns for slo in slos if slo.metric in metrics), default=None)

    max_ttft_ns = min((slo.limit_ns for slo in slos if (slo.statistic, slo.metric) == ("max", "ttft")), default=None)
    return Limits(tightest("ttft"), tightest("itl", "tpot"), tightest("e2e"), max_ttft_ns)
