"""The busiest stretch of a trace with arrival times, on which a plan makes its short runs."""

import math
from dataclasses import replace

import numpy as np

from testbed.config.settings import Settings
from testbed.config.slo import METRICS, Slo
from testbed.results.metrics.sample import Sample
from testbed.results.records import Records
from testbed.studies.planning.summary import Stretch
from testbed.workload.arrivals import Floats
from testbed.workload.source import LoadSource
from testbed.workload.workload import Workload

# A stretch has at least so many requests, this share of the trace's, and as many as come in so many seconds.
_MIN_REQUESTS = 1500
_MIN_SHARE = 1 / 6
_MIN_DURATION_S = 60
# One with more than this share of the trace would save too little.
_MAX_SHARE = 0.5


class StretchLoad(LoadSource):
    """One stretch of a trace. Its rate is that of the whole trace, so the same rate speeds both up alike."""

    def __init__(self, settings: Settings, stretch: Stretch) -> None:
        super().__init__(settings)
        self._stretch = stretch

    def workload(self, rate: float | None, seed: int, count: int | None = None) -> Workload:
        first = self._stretch["first_request"]
        return super().workload(rate, seed, count).between(first, first + self._stretch["requests"])


def busiest_stretch(source: LoadSource, rate: float) -> Stretch | None:
    """Returns the stretch in which work arrives the fastest, or None if the load is to be run whole."""
    if not (source.trace and source.timed):
        return None
    workload = source.trace.workload
    requests = math.ceil(max(_MIN_REQUESTS, _MIN_SHARE * len(workload), _MIN_DURATION_S * rate))
    # A stretch would lack the later calls of conversations that began before it.
    if requests > _MAX_SHARE * len(workload) or not workload.openers.all():
        return None
    work_before = np.cumsum(request_weights(workload, workload))
    work = work_before[requests:] - work_before[:-requests]
    spans_ns = workload.arrival_ns[requests:] - workload.arrival_ns[1 : 1 - requests]
    # Requests that all come at once have no rate to scale.
    if not spans_ns.all():
        return None
    return {"first_request": int(np.argmax(work / spans_ns)) + 1, "requests": requests}


def request_weights(workload: Workload, usual: Workload) -> Floats:
    """Returns each request's work as a multiple of a `usual` one's. Its prompt and its answer each count half."""
    prompts = workload.input_tokens / usual.input_tokens.mean()
    answers = workload.output_tokens / usual.output_tokens.mean()
    weights: Floats = (prompts + answers) / 2
    return weights


def breaks_whole_trace(records: Records, share: float) -> bool:
    """Whether a run of this share of a trace has more misses than an SLO allows the whole of it."""
    # The stretch may hold any other share of the requests that a tenant's SLOs judge.
    if any(slos for _, slos in records.workload.tenants):
        return False
    sample = Sample(records, None, range(len(records.workload.class_slos)))
    slos = [_if_rest_is_instant(slo, share) for slo in records.workload.slos if slo.metric in METRICS]
    return any(not sample.verdict(slo, None)["met"] for slo in slos if slo)


def _if_rest_is_instant(slo: Slo, share: float) -> Slo | None:
    """Returns what a share of the requests must meet if the others take no time, or None if anything would do."""
    if slo.quantile is None:
        return replace(slo, limit_ns=math.ceil(slo.limit_ns / share))
    if slo.quantile == 1:
        return slo
    quantile = 1 - (1 - slo.quantile) / share
    if quantile <= 0:
        return None
    return replace(slo, statistic=f"p{100 * quantile:f}")
