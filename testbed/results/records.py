"""Collects what happened during a run, and turns it into tables."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from testbed.config.slo import Slo
from testbed.policy.request import FinishReason, Request
from testbed.results.metrics.distribution import Distribution
from testbed.results.metrics.gaps import GapSketch, TokenGaps
from testbed.results.metrics.intervals import SEGMENTS
from testbed.results.metrics.window import Table, Window, steady_window
from testbed.results.steps import StepLog

# How a request ended: its status and the reason. The `ending` column holds an index into this.
ENDINGS = (
    ("completed", "length"),
    ("completed", "stop"),
    ("completed", "cut short at max_model_len"),
    ("rejected", "the prompt is not shorter than max_model_len"),
    ("rejected", "the queue was full"),
    ("rejected", "over the rate limit"),
    ("rejected", "the server refused it"),
    ("failed", "aborted"),
    ("failed", "timed out"),
    ("failed", "its replica failed"),
    ("failed", "the server gave an error"),
    ("failed", "the connection broke"),
    ("failed", "the run was interrupted"),
)
LENGTH, STOP, CUT_SHORT, REJECTED, QUEUE_FULL, RATE_LIMITED, REFUSED = range(7)
ABORTED, TIMED_OUT, CRASHED, SERVER_ERROR, BROKEN, INTERRUPTED = range(REFUSED + 1, len(ENDINGS))
_ENDING_OF = {
    FinishReason.LENGTH: LENGTH,
    FinishReason.STOP: STOP,
    FinishReason.REJECTED: REJECTED,
    FinishReason.ABORT: ABORTED,
}
_COLUMNS = (
    "id",
    "ending",
    "admitted_ns",
    "finish_ns",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "preemptions",
    "attempts",
    "streak_values",
)
# Steps are spelled out for this many requests at a time, which bounds the memory that it takes.
_REQUESTS_PER_PASS = 4096
_MAX_TENANTS_LISTED = 32


class Period(NamedTuple):
    """A time that a replica spent in one state, holding its GPUs."""

    replica: int
    state: str
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class WorkloadInfo:
    """What the workload says of the requests sent."""

    # `due_ns` and `sent_ns`, and any of `wanted_tokens`, `max_tokens`, `tenant`, `priority`, `session`, `pause_ns`
    # and `adapter`. A client on a real network adds `released_ns`, when a request was free to leave.
    columns: Table
    # The study's. They hold for every request whose tenant has none of its own.
    slos: Sequence[Slo] = ()
    # By the index in the `tenant` column: each tenant's name and its own SLOs.
    tenants: Sequence[tuple[str, Sequence[Slo]]] = ()
    prefixes: Sequence[Sequence[tuple[int, Hashable]]] | None = None
    # Whether to leave the warm-up and the drain out of the latencies.
    trim: bool = False
    # Columns of the requests that cannot be seen from outside a server, and are stored as null.
    unknown: Sequence[str] = ()
    # By the index in the `adapter` column.
    adapter_names: Sequence[str] = ()

    @cached_property
    def classes(self) -> list[Sequence[Slo]]:
        """The SLOs of each class of requests that is judged by itself. The first is of all other requests."""
        return [self.slos, *(slos or self.slos for _, slos in map(self.tenants.__getitem__, self.listed))]

    @cached_property
    def listed(self) -> list[int]:
        """The tenants that get figures of their own: those with SLOs, and the largest of the others."""
        counts = np.bincount(self.columns["tenant"], minlength=len(self.tenants)) if self.tenants else np.zeros(0)
        largest = set(np.argsort(-counts, kind="stable")[:_MAX_TENANTS_LISTED].tolist())
        return [index for index, (_, slos) in enumerate(self.tenants) if slos or index in largest]

    def class_of(self, ids: NDArray[Any]) -> NDArray[Any]:
        if not self.tenants:
            return np.zeros(len(ids), dtype=np.int8)
        classes = np.zeros(len(self.tenants), dtype=np.int32)
        classes[self.listed] = np.arange(1, len(self.listed) + 1)
        return classes[self.columns["tenant"][ids]]


@dataclass(frozen=True)
class Records:
    """Row i of `requests` is request i. A time that never came is -1."""

    requests: Table
    steps: Table
    asked: WorkloadInfo
    # For each class of `asked`, the gaps of its completed requests that count.
    sketches: Sequence[GapSketch]
    periods: Sequence[Period]
    # Which requests count, if not all.
    window: Window | None
    # The due times that cut those into equal segments.
    segment_edges_ns: NDArray[Any]
    # Of a server's `/metrics`, in a run that had a URL.
    samples: Table | None = None

    @cached_property
    def gaps(self) -> Distribution:
        return GapSketch.joined(self.sketches).distribution()

    @cached_property
    def end_ns(self) -> int:
        return max(1, int(self.requests["finish_ns"].max()))

    @cached_property
    def largest(self) -> dict[str, int]:
        """The most `tokens` and `sequences` in a step, and the longest `context` of a request."""
        steps, requests = self.steps, self.requests
        return {
            "tokens": int((steps["prefill_tokens"].astype(int) + steps["decode_tokens"]).max(initial=0)),
            "sequences": int(steps["running"].max(initial=0)),
            "context": int((requests["input_tokens"] + requests["output_tokens"]).max()),
        }


class ReplicaLog:
    """What one replica did. Replica -1 has the requests that ended before they reached one."""

    def __init__(self, replica: int = 0) -> None:
        self.replica = replica
        self.steps = StepLog()
        self._rows = array("q")
        self._streaks = array("q")
        self._chunks: Table | None = None

    def seen_at(self, times_ns: NDArray[np.int64]) -> None:
        """For a server whose steps cannot be seen: the requests' streaks are of chunks, which came at these times."""
        none = np.zeros_like(times_ns)
        self._chunks = {"first_step": np.arange(len(none)), "steps": none + 1, "start_ns": times_ns}
        self._chunks |= {"duration_ns": none, "growth_ns": none}

    def finished(self, request: Request, ending: int | None = None, attempts: int = 1) -> None:
        """An `ending` overrides the scheduler's reason."""
        output_tokens = request.length - request.prompt_tokens
        if ending is None:
            ending = _ENDING_OF[request.finish_reason or FinishReason.ABORT]
            if ending == LENGTH and output_tokens < request.max_tokens:
                ending = CUT_SHORT
        self._rows.fromlist(
            [
                request.id,
                ending,
                request.first_admitted_ns,
                request.finish_ns,
                request.prompt_tokens,
                output_tokens,
                request.cached_tokens,
                request.preemptions,
                attempts,
                len(request.token_steps),
            ]
        )
        self._streaks.fromlist(request.token_steps)

    def column(self, name: str) -> NDArray[np.int64]:
        return np.frombuffer(self._rows, dtype=np.int64)[_COLUMNS.index(name) :: len(_COLUMNS)]

    def tables(
        self, asked: WorkloadInfo, counted: NDArray[np.bool_], sketches: Sequence[GapSketch]
    ) -> tuple[Table, Table]:
        """The requests, in the order in which they ended, and the steps. Gaps that count go to their class's sketch."""
        steps = self.steps.table()
        rows = np.frombuffer(self._rows, dtype=np.int64).reshape(-1, len(_COLUMNS))
        self._rows = array("q")
        requests: Table = dict(zip(_COLUMNS, rows.T, strict=True))
        streak_counts = requests.pop("streak_values") // 2
        streaks = np.frombuffer(self._streaks, dtype=np.int64).reshape(-1, 2)
        requests["first_token_ns"] = np.full(len(rows), -1)
        requests["max_gap_ns"] = np.full(len(rows), -1)
        completed = requests["ending"] < REJECTED
        requests["good"] = completed.copy()
        classes = asked.class_of(requests["id"])
        pooled = completed & counted[requests["id"]]
        groups = [
            (kind & (classes == own), own, kind is pooled)
            for own in np.flatnonzero(np.bincount(classes)).tolist()
            for kind in (pooled, ~pooled & (streak_counts > 0))
        ]
        for group, own, counts in groups:
            indices, own_streaks, used = np.flatnonzero(group), streaks[np.repeat(group, streak_counts)], 0
            for start in range(0, len(indices), _REQUESTS_PER_PASS):
                batch = indices[start : start + _REQUESTS_PER_PASS]
                count = int(streak_counts[batch].sum())
                gaps = TokenGaps(
                    self._chunks or steps,
                    own_streaks[used : used + count],
                    streak_counts[batch],
                    requests["output_tokens"][batch],
                )
                used += count
                requests["first_token_ns"][batch] = gaps.first_token_ns
                requests["max_gap_ns"][batch] = gaps.largest_ns()
                if counts:
                    gaps.add_to(sketches[own])
                for slo in asked.classes[own]:
                    if slo.metric == "itl" and slo.quantile is not None:
                        requests["good"][batch] &= gaps.within(slo.quantile, slo.limit_ns)
        return requests, steps


def latencies_ns(requests: Table) -> dict[str, NDArray[np.float64]]:
    """TTFT, TPOT and end-to-end latency of each request, counted from when it was due. NaN where undefined."""
    done = requests["ending"] < REJECTED
    ttft = np.where(done, requests["first_token_ns"] - requests["due_ns"], np.nan)
    e2e = np.where(done, requests["finish_ns"] - requests["due_ns"], np.nan)
    gaps = np.where(requests["output_tokens"] > 1, requests["output_tokens"] - 1, np.nan)
    return {"ttft": ttft, "tpot": (e2e - ttft) / gaps, "e2e": e2e}


def collect(
    logs: Sequence[ReplicaLog], asked: WorkloadInfo, periods: Sequence[Period] = (), samples: Table | None = None
) -> Records:
    """Joins the replicas' logs. Every request sent must have ended in exactly one of them."""
    due_ns, order = asked.columns["due_ns"], np.argsort(ids := np.concatenate([log.column("id") for log in logs]))
    if not np.array_equal(ids[order], np.arange(len(due_ns))):
        raise RuntimeError(f"{len(due_ns)} requests were due, but {len(order)} ended")
    window = None
    if asked.trim:
        times = {
            name: np.concatenate([log.column(name) for log in logs])[order] for name in ("admitted_ns", "finish_ns")
        }
        window = steady_window(times | asked.columns)
    counted = window.holds(due_ns) if window else np.ones(len(due_ns), dtype=bool)
    if not counted.any():
        window, counted = None, ~counted
    edges_ns = np.quantile(due_ns[counted], np.arange(1, SEGMENTS) / SEGMENTS).astype(np.int64)
    sketches = [GapSketch(edges_ns) for _ in asked.classes]
    per_replica = [log.tables(asked, counted, sketches) for log in logs]
    requests, steps = (_stack(tables, [log.replica for log in logs]) for tables in zip(*per_replica, strict=True))
    requests = {name: requests.pop(name)[order] for name in list(requests)} | asked.columns
    latencies, classes = latencies_ns(requests), asked.class_of(requests["id"])
    for own, slos in enumerate(asked.classes):
        for slo in slos:
            # The mean of a request's gaps is its TPOT. Their quantiles were judged with the gaps at hand.
            if slo.metric != "itl" or slo.quantile is None:
                late = latencies["tpot" if slo.metric == "itl" else slo.metric] > slo.limit_ns
                requests["good"] &= ~(late & (classes == own))
    return Records(requests, steps, asked, sketches, periods, window, edges_ns, samples)


def _stack(tables: Sequence[Table], replicas: Sequence[int]) -> Table:
    """Empties the tables as it goes, so that no more than one column is held twice."""
    sizes = [len(next(iter(table.values()))) for table in tables]
    columns = {name: np.concatenate([table.pop(name) for table in tables]) for name in list(tables[0])}
    return {"replica": np.repeat(np.array(replicas, dtype=np.int16), sizes), **columns}
