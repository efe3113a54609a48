"""Picks the requests that show what is wrong with a run, and the part of their time that matters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.config.slo import Slo, parse_slos
from testbed.dashboards.records import RunRecords
from testbed.results.report.text import percent
from testbed.results.storage.stored import in_window
from testbed.results.table import Table

_TITLES = {"ttft": "TTFT", "e2e": "End-to-end latency", "tpot": "TPOT", "itl": "ITL"}


@dataclass(frozen=True)
class Focus:
    requests: Table
    # The start of a sentence on them, with a place for a share of their time.
    opening: str
    # The latency in question. Its columns say from when to when the requests' time counts.
    metric: str = "e2e"
    # The SLO that they miss, if that is why they were picked.
    slo: Slo | None = None

    @property
    def title(self) -> str:
        return _TITLES[self.metric]

    @property
    def includes_queue(self) -> bool:
        return self.metric in ("ttft", "e2e")

    @property
    def start_column(self) -> str:
        return "due_ns" if self.includes_queue else "first_token_ns"

    @property
    def end_column(self) -> str:
        return "first_token_ns" if self.metric == "ttft" else "finish_ns"

    @property
    def count(self) -> int:
        return len(self.requests["id"])

    def total_ns(self, start: str, end: str) -> float:
        return float((self.requests[end] - self.requests[start]).sum(dtype=float))

    def count_between(self, start: str, end: str, times_ns: NDArray[Any]) -> NDArray[np.intp]:
        """Counts, at each of the times, the requests that have reached the column `start` and not yet `end`."""
        started, ended = (np.sort(self.requests[name]).searchsorted(times_ns, "right") for name in (start, end))
        return np.asarray(started - ended)


def focus_of(records: RunRecords) -> Focus:
    """Takes the last tenth of an unsteady run, or else the requests that miss an SLO, or else all that completed."""
    summary, requests = records.run.summary, records.requests
    rows = np.flatnonzero(~np.isnan(requests["ttft_ms"]))
    if summary["steady"] is False:
        last = rows[np.argsort(requests["due_ns"][rows])[-len(rows) // 10 :]]
        opening = "The backlog keeps growing: the last tenth of requests spend {} of their time"
        return Focus(_select(requests, last), opening)
    missed = [verdict for verdict in summary["slos"] if not verdict["met"] and verdict["value_ms"]]
    if not missed:
        return Focus(_select(requests, rows), "Requests spend {} of their time")
    verdict = max(missed, key=lambda verdict: verdict["value_ms"] / verdict["limit_ms"])
    (slo,) = parse_slos([verdict["slo"]])
    rows = rows[in_window(records.run, requests["due_ns"][rows])]
    if verdict["tenant"] is not None:
        rows = rows[records.tenants()[rows] == verdict["tenant"]]
    share = 1.0 if slo.quantile is None else max(0.01, 1 - slo.quantile)
    if slo.metric == "itl" and slo.quantile != 1:
        # A percentile of the pooled gaps comes from all requests.
        share = 1.0
    latencies = requests["max_gap_ns" if slo.metric == "itl" else f"{slo.metric}_ms"][rows]
    slowest = rows[np.argsort(np.nan_to_num(latencies))[-max(1, round(share * len(rows))) :]]
    who = "requests" if share == 1 else f"the slowest {percent(share).replace('.0', '')} of requests"
    of_what = "it" if slo.metric in ("ttft", "e2e") else "their time after the first token"
    opening = f"{_TITLES[slo.metric]} misses its limit: {who} spend {{}} of {of_what}"
    return Focus(_select(requests, slowest), opening, slo.metric, slo)


def _select(requests: Table, rows: NDArray[np.intp]) -> Table:
    if len(rows) == len(requests["id"]):
        return requests
    return {name: column[rows] for name, column in requests.items()}
