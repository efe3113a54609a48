"""Simulates the observed period, and takes from it the figures that a server's metrics have."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from testbed.config.settings import Settings
from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.results.collecting import collect
from testbed.results.endings import REJECTED
from testbed.results.metrics.distribution import Distribution
from testbed.results.records import Records, WorkloadInfo, latencies_ns
from testbed.results.steps import span_duration_ns
from testbed.studies.advising.period import MEAN_KEYS, Period
from testbed.studies.backends.base import BackendResult
from testbed.studies.backends.simulated import SimBackend
from testbed.workload.client import Client
from testbed.workload.source import LoadSource

# A period is drawn several times, which also shows how much chance moves its figures.
_REQUESTS_IN_ALL = 600
_MIN_DRAWS = 3
_MAX_DRAWS = 5
# Of a longer period, a draw has this many requests, or three for each that is in flight.
_REQUESTS_PER_DRAW = 400
_MAX_IN_FLIGHT = 5000
Pattern = Literal["steady", "peak", "clients"]


class Arrivals(NamedTuple):
    """How the period's requests came, which its metrics do not tell.

    `steady` is at the mean rate throughout. `peak` is from idle, at a higher rate for a part of the period. With
    `clients` as many are always in flight, as under a benchmark's limit or behind a standing backlog.
    """

    pattern: Pattern = "steady"
    # The rate while requests came, over the period's mean.
    speed_up: float = 1.0


class Draw(NamedTuple):
    """One simulation of the period."""

    figures: dict[str, float]
    # In milliseconds, by the metric.
    latencies: dict[str, Distribution]
    # The most tokens that a step had.
    step_tokens: int


class Replay:
    """Draws the period's requests once, and runs them on any back end."""

    def __init__(self, settings: Settings, period: Period) -> None:
        self._period = period
        self._in_flight = min(_MAX_IN_FLIGHT, period.in_flight)
        self._requests = min(period.requests, max(_REQUESTS_PER_DRAW, math.ceil(3 * self._in_flight)))
        # Before and after those that count, so that they meet a server that is as busy as ever.
        self._padding = math.ceil(1.2 * self._in_flight) + 4
        draws = min(_MAX_DRAWS, max(_MIN_DRAWS, _REQUESTS_IN_ALL // self._requests))
        source = LoadSource(settings)
        count = self._requests + 2 * self._padding
        self._workloads = [source.workload(period.rate, settings.seed + draw, count) for draw in range(draws)]

    def run(self, backend: SimBackend, arrivals: Arrivals, briefly: bool = False) -> list[Draw]:
        """Simulates every draw, or `briefly` only the first, which shows how the figures respond to a change."""
        return [self._draw(backend, arrivals, seed) for seed in range(1 if briefly else len(self._workloads))]

    def clients(self, arrivals: Arrivals) -> int:
        """Returns the requests in flight while any were, by Little's law."""
        return max(1, round(self._in_flight * arrivals.speed_up))

    def _draw(self, backend: SimBackend, arrivals: Arrivals, seed: int) -> Draw:
        workload = self._workloads[seed]
        padding = self._padding
        if arrivals.pattern == "peak":
            workload = workload.first(self._requests)
            padding = 0
        clients = None
        # The period had exactly its mean rate, which a draw only comes near.
        scale = (workload.rate or 0) / (self._period.rate * arrivals.speed_up)
        if arrivals.pattern == "clients":
            clients = self.clients(arrivals)
            scale = 0
        client = Client(replace(workload, arrival_ns=(workload.arrival_ns * scale).astype(np.int64)), clients)
        result = backend.serve(client, seed)
        _, sent_ns = client.times_ns()
        counted = np.zeros(len(sent_ns), dtype=bool)
        counted[padding : len(sent_ns) - padding] = True
        records = collect(result.logs, WorkloadInfo({"due_ns": sent_ns, "sent_ns": sent_ns}, pooled=counted))
        return _draw_of(records, counted, backend, result)


def _draw_of(records: Records, counted: np.ndarray, backend: SimBackend, result: BackendResult) -> Draw:
    completed = counted & (records.requests["ending"] < REJECTED)
    requests = {name: column[completed] for name, column in records.requests.items()}
    figures = {"lost_share": 1 - completed.sum() / counted.sum()}
    if not completed.any():
        return Draw(figures, {}, 0)
    front_end_ns = backend.resolved_replica.cost.front_end_ns(int(requests["input_tokens"].mean()))
    times_ns = latencies_ns(requests)
    times_ns["queue"] = np.maximum(0, requests["admitted_ns"] - requests["sent_ns"] - front_end_ns)
    times_ns["prefill"] = requests["first_token_ns"] - requests["admitted_ns"]
    if result.prefill_ends:
        ids, ends_ns = np.array(result.prefill_ends).reshape(-1, 2).T
        prefilled_ns = np.full(len(completed), np.nan)
        prefilled_ns[ids] = ends_ns
        prefilled_ns = prefilled_ns[completed]
        times_ns["prefill"] = prefilled_ns - requests["admitted_ns"]
        times_ns["handover"] = requests["first_token_ns"] - prefilled_ns
        # The one simulated front end stands for the API servers of both sides.
        times_ns["prefill_ttft"] = prefilled_ns - requests["sent_ns"] - front_end_ns / 2
    latencies = {metric: Distribution(values[~np.isnan(values)] / NS_PER_MS) for metric, values in times_ns.items()}
    # A server times its steps' outputs, so tokens that come in one step have no gaps between them.
    gaps = records.gaps
    latencies["itl"] = Distribution(gaps.values / NS_PER_MS, gaps.counts * (gaps.values > 0))
    sampled = [metric for metric in MEAN_KEYS if len(latencies.get(metric, ()))]
    figures |= {MEAN_KEYS[metric]: latencies[metric].statistic(None) or 0 for metric in sampled}

    start_ns = requests["sent_ns"].min()
    end_ns = requests["finish_ns"].max()
    steps = records.steps
    busy_ns = span_duration_ns(*(steps[name].astype(float) for name in ("steps", "duration_ns", "growth_ns")))
    time_shares = busy_ns * (steps["start_ns"] >= start_ns) * (steps["start_ns"] < end_ns) / (end_ns - start_ns)
    # The gauges are those of the replicas that decode.
    time_shares *= np.isin(steps["replica"], result.pools[-1]["replica_ids"])
    fleet_blocks = backend.config.num_blocks * backend.pools[-1].settings.replicas
    figures |= {
        "request_throughput": completed.sum() * NS_PER_S / (end_ns - start_ns),
        "running": time_shares @ steps["running"],
        "kv_usage": time_shares @ steps["used_blocks"] / fleet_blocks,
        "preemptions_per_request": requests["preemptions"].mean(),
        "hit_rate": requests["cached_tokens"].sum() / requests["input_tokens"].sum(),
    }
    return Draw({key: float(value) for key, value in figures.items()}, latencies, records.largest["tokens"])


def pooled(draws: list[Draw], metric: str) -> Distribution:
    """Returns one latency's values in all draws."""
    samples = [draw.latencies[metric] for draw in draws if metric in draw.latencies] or [Distribution([])]
    values = np.concatenate([sample.values for sample in samples])
    return Distribution(values, np.concatenate([sample.counts for sample in samples]))
