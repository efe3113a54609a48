"""Collects what happened during a run, and turns it into tables."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.policy.request import FinishReason, Request
from testbed.results.distribution import Distribution
from testbed.results.gaps import GapSketch, TokenGaps
from testbed.results.slo import Slo
from testbed.results.steps import StepLog

Table = dict[str, NDArray[Any]]

# How a request ended: its status and the reason. The `ending` column holds an index into this.
ENDINGS = (
    ("completed", "length"),
    ("completed", "stop"),
    ("completed", "cut short at max_model_len"),
    ("rejected", "the prompt is not shorter than max_model_len"),
    ("failed", "aborted"),
)
LENGTH, STOP, CUT_SHORT, REJECTED, ABORTED = range(len(ENDINGS))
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
    "streak_values",
)
# Steps are spelled out for this many requests at a time, which bounds the memory that it takes.
_REQUESTS_PER_PASS = 4096


@dataclass(frozen=True)
class Records:
    """Row i of `requests` is request i. A time that never came is -1."""

    requests: Table
    steps: Table
    # Pooled over completed requests.
    gaps: Distribution


class ReplicaLog:
    """What one engine did."""

    def __init__(self) -> None:
        self.steps = StepLog()
        self._rows = array("q")
        self._streaks = array("q")

    def finished(self, request: Request) -> None:
        ending = _ENDING_OF[request.finish_reason or FinishReason.ABORT]
        output_tokens = request.length - request.prompt_tokens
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
                len(request.token_steps),
            ]
        )
        self._streaks.fromlist(request.token_steps)

    def tables(self, slos: Sequence[Slo], sketch: GapSketch) -> tuple[Table, Table]:
        """The requests, in the order in which they ended, and the steps. Moves the gaps to `sketch`."""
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
        for group, pooled in ((completed, True), (~completed & (streak_counts > 0), False)):
            indices, own_streaks, used = np.flatnonzero(group), streaks[np.repeat(group, streak_counts)], 0
            for start in range(0, len(indices), _REQUESTS_PER_PASS):
                batch = indices[start : start + _REQUESTS_PER_PASS]
                count = int(streak_counts[batch].sum())
                gaps = TokenGaps(steps, own_streaks[used : used + count], streak_counts[batch])
                used += count
                requests["first_token_ns"][batch] = gaps.first_token_ns
                requests["max_gap_ns"][batch] = gaps.largest_ns()
                if pooled:
                    gaps.add_to(sketch)
                    for slo in slos:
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
    logs: Sequence[ReplicaLog], due_ns: NDArray[np.int64], sent_ns: NDArray[np.int64], slos: Sequence[Slo]
) -> Records:
    """Joins the replicas' logs. Every request sent must have ended in exactly one of them."""
    sketch = GapSketch()
    per_replica = [log.tables(slos, sketch) for log in logs]
    requests, steps = (_stack(tables) for tables in zip(*per_replica, strict=True))
    order = np.argsort(requests["id"])
    if not np.array_equal(requests["id"][order], np.arange(len(due_ns))):
        raise RuntimeError(f"{len(due_ns)} requests were due, but {len(order)} ended")
    requests = {name: requests.pop(name)[order] for name in list(requests)} | {
        "due_ns": due_ns,
        "sent_ns": sent_ns,
    }
    latencies = latencies_ns(requests)
    for slo in slos:
        # The mean of a request's gaps is its TPOT. Their quantiles were judged with the gaps at hand.
        if slo.metric != "itl" or slo.quantile is None:
            requests["good"] &= ~(latencies["tpot" if slo.metric == "itl" else slo.metric] > slo.limit_ns)
    return Records(requests, steps, sketch.distribution())


def _stack(tables: Sequence[Table]) -> Table:
    """Empties the tables as it goes, so that no more than one column is held twice."""
    sizes = [len(next(iter(table.values()))) for table in tables]
    columns = {name: np.concatenate([table.pop(name) for table in tables]) for name in list(tables[0])}
    return {"replica": np.repeat(np.arange(len(tables), dtype=np.int16), sizes), **columns}
