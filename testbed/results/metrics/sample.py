"""The latency statistics of some of a run's requests."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.config.slo import METRICS, Slo
from testbed.config.units import NS_PER_MS
from testbed.results.metrics.distribution import Distribution
from testbed.results.metrics.gaps import GapSketch
from testbed.results.metrics.intervals import SEGMENTS, Interval, mean_interval, quantile_interval
from testbed.results.records import ABORTED, ENDINGS, REJECTED, Records, latencies_ns

STATISTICS = {"mean": None, "median": 0.5, "p90": 0.9, "p99": 0.99}
_JUDGED = ("ending", "good", "due_ns", "first_token_ns", "finish_ns", "input_tokens", "output_tokens", "max_gap_ns")


def latency_key(statistic: str, metric: str) -> str:
    return f"{'median' if statistic == 'p50' else statistic}_{'e2el' if metric == 'e2e' else metric}_ms"


class Sample:
    """Its latencies are those of the completed requests. It has pooled ITL only if it is made of whole classes."""

    def __init__(self, records: Records, rows: NDArray[np.bool_] | None, classes: Sequence[int] = ()) -> None:
        requests = records.requests
        self._requests = requests if rows is None else {name: requests[name][rows] for name in _JUDGED}
        self._edges_ns = records.segment_edges_ns
        self._gaps = GapSketch.joined([records.sketches[own] for own in classes]) if classes else None
        self.endings = np.bincount(self._requests["ending"], minlength=len(ENDINGS)).tolist()
        self.sent, self.completed = sum(self.endings), sum(self.endings[:REJECTED])
        self.good = int(self._requests["good"].sum())
        done = self._requests["ending"] < REJECTED
        self.input_tokens, self.output_tokens = (
            int(self._requests[f"{side}_tokens"][done].sum()) for side in ("input", "output")
        )

    @cached_property
    def _values(self) -> dict[str, NDArray[np.float64]]:
        return latencies_ns(self._requests)

    @cached_property
    def latencies(self) -> dict[str, Distribution]:
        samples = {name: Distribution(values[~np.isnan(values)]) for name, values in self._values.items()}
        largest = self._requests["max_gap_ns"][self._requests["ending"] < REJECTED]
        samples["max_itl"] = Distribution(largest[largest >= 0])
        return samples | ({"itl": self._gaps.distribution()} if self._gaps else {})

    def counts(self) -> dict[str, int]:
        failed = sum(self.endings[ABORTED:])
        return {"completed": self.completed, "failed": failed, "rejected": self.sent - self.completed - failed}

    def latency_figures(self) -> dict[str, float | None]:
        figures = {
            latency_key(statistic, metric): _ms(self.latencies[metric].statistic(quantile))
            for metric in ("ttft", "tpot", "itl", "e2e")
            if metric in self.latencies
            for statistic, quantile in STATISTICS.items()
        }
        return figures | {"p99_max_itl_ms": _ms(self.latencies["max_itl"].statistic(0.99))}

    def intervals(self) -> dict[str, list[float | None] | None]:
        return {
            latency_key(statistic, metric): _pair_ms(self._interval(metric, quantile, self.latencies[metric]))
            for metric in METRICS
            for statistic, quantile in STATISTICS.items()
        }

    def verdict(self, slo: Slo, tenant: str | None) -> dict[str, Any]:
        """It is `clear` if the whole interval is on one side of the limit. A maximum has none, and is taken as seen."""
        sample, misses = self.latencies[slo.metric], self.sent - self.completed
        if slo.metric == "itl":
            # A request that did not complete weighs as many infinite gaps as the others have on average.
            misses *= max(1, round(len(sample) / max(1, self.completed)))
            if slo.statistic == "max":
                sample = self.latencies["max_itl"]
        sample = sample.with_misses(misses)
        value_ns, interval = sample.statistic(slo.quantile), self._interval(slo.metric, slo.quantile, sample)
        clear = (
            not interval[0] <= slo.limit_ns < interval[1]
            if interval
            else slo.quantile == 1 or value_ns in (None, math.inf)
        )
        return {
            "slo": str(slo),
            "tenant": tenant,
            "value_ms": _ms(value_ns),
            "interval_ms": _pair_ms(interval),
            "limit_ms": slo.limit_ns / NS_PER_MS,
            "met": (value_ns or 0) <= slo.limit_ns,
            "clear": clear,
        }

    def doubts(self, slo: Slo, tenant: str | None) -> list[str]:
        whose = "" if tenant is None else f" for {tenant}"
        if not len(self.latencies[slo.metric]) and self.sent == self.completed:
            return [f"{slo}{whose} was not tested: no request has such a latency."]
        if self.sent < slo.samples_needed:
            return [
                f"{self.sent} requests are too few to judge {slo}{whose}: showing {slo.statistic[1:]}% at 95% "
                f"confidence takes {slo.samples_needed} requests with no miss."
            ]
        return []

    @cached_property
    def _segments(self) -> NDArray[np.intp]:
        return np.searchsorted(self._edges_ns, self._requests["due_ns"], "right")

    def _interval(self, metric: str, quantile: float | None, sample: Distribution) -> Interval | None:
        """Requests that came all at once are no sample of anything. Nor are the gaps of only a few."""
        value = sample.statistic(quantile)
        if value is None or self._edges_ns[0] == self._edges_ns[-1] or self.sent < 2 * SEGMENTS:
            return None
        if metric == "itl" and self._gaps:
            sums, counts = self._gaps.by_segment(None if quantile is None else value)
        else:
            values = self._values[metric]
            if len(sample) > len(self.latencies[metric]):
                values = np.where(self._requests["ending"] < REJECTED, values, math.inf)
            known = ~np.isnan(values)
            counted = (
                np.where(known, values, 0)
                if quantile is None
                else values >= value
                if math.isinf(value)
                else values > value
            )
            sums, counts = (np.bincount(self._segments, each, SEGMENTS) for each in (counted, known))
        return (
            mean_interval(value, sums, counts)
            if quantile is None
            else quantile_interval(sample, quantile, sums, counts)
        )


def _ms(value_ns: float | None) -> float | None:
    return None if value_ns is None or math.isinf(value_ns) else value_ns / NS_PER_MS


def _pair_ms(interval: Interval | None) -> list[float | None] | None:
    return None if interval is None else [_ms(bound) for bound in interval]
