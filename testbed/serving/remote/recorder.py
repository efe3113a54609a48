"""From a run's exchanges to records, figures and doubts."""

import math
from collections import Counter
from typing import Any

import numpy as np

from testbed.config.units import NS_PER_MS
from testbed.policy.request import Request
from testbed.results.metrics.window import Table
from testbed.results.records import CUT_SHORT, LENGTH, REJECTED, STOP, ReplicaLog
from testbed.serving.remote.gauges import COLUMNS
from testbed.serving.remote.load import RemoteLoad
from testbed.workload.workload import Workload

_FAULTS_SHOWN = 3
# Lateness is worth a warning from this much, if it is also this share of the mean TTFT.
_LATE_MS, _LATE_SHARE = 5.0, 0.05
_TOLERATED_SHARE = 0.02
_MERGED_SHARE = 0.1


class RunRecorder:
    """The requests that left are numbered anew, since an interrupted run has gaps between its rows."""

    def __init__(self, load: RemoteLoad, workload: Workload, released_ns: np.ndarray) -> None:
        """`released_ns` is when each row was free to leave."""
        self.rows = np.array(sorted(load.exchanges), dtype=np.int64)
        self._exchanges = exchanges = [load.exchanges[row] for row in self.rows.tolist()]
        self._workload = workload
        self.sent_ns = np.array([own.sent_ns - load.origin_ns for own in exchanges])
        self._lateness_ms = (self.sent_ns - released_ns[self.rows]) / NS_PER_MS
        self.samples: Table = {name: np.array([own[name] for own in load.gauges.samples]) for name in COLUMNS}
        self.samples["time_ns"] = (self.samples["time_ns"].astype(np.int64) - load.origin_ns).clip(0)
        self._done = [
            (row, own) for row, own in zip(self.rows.tolist(), exchanges, strict=True) if own.ending < REJECTED
        ]
        self._ttfts_ns: list[int] = []
        self._chunks = 0
        self.log = self._log(load.origin_ns)

    @property
    def unknown(self) -> tuple[str, ...]:
        """The columns of the requests that cannot be seen from outside."""
        told = any(own.cached_tokens is not None for own in self._exchanges)
        return "admitted_ns", "preemptions", *["cached_tokens"] * (not told)

    def figures(self) -> dict[str, Any]:
        """None stands for what the server does not tell."""

        def whole(value: float) -> int | None:
            return None if math.isnan(value) else int(value)

        def rise(name: str) -> int | None:
            values = self.samples[name]
            return whole(np.diff(values).clip(0).sum()) if len(values) > 1 else None

        figures: dict[str, Any] = {
            "num_preemptions": rise("total_preemptions"),
            "peak_running": whole(np.fmax.reduce(self.samples["running"], initial=self._most_answered())),
            "swapped_tokens": None,
            "p99_lateness_ms": float(np.quantile(self._lateness_ms, 0.99)),
            "max_lateness_ms": float(self._lateness_ms.max()),
        }
        if drafts := rise("total_drafts"):
            drafted = rise("total_draft_tokens") or 0
            accepted = rise("total_accepted_tokens") or 0
            figures |= {
                "num_drafts": drafts,
                "draft_tokens": drafted,
                "accepted_tokens": accepted,
                "acceptance_rate": accepted / drafted if drafted else None,
                "mean_accepted_length": 1 + accepted / drafts,
            }
        return figures | ({"cached_tokens": rise("total_cached_tokens")} if "cached_tokens" in self.unknown else {})

    def warnings(self) -> list[str]:
        faults = Counter(own.fault for own in self._exchanges if own.fault)
        warnings = [f"What {count:,} of them met: {fault}." for fault, count in faults.most_common(_FAULTS_SHOWN)]
        late_ms, ttft_ms = self.figures()["p99_lateness_ms"], np.mean(self._ttfts_ns or [0]) / NS_PER_MS
        if late_ms > max(_LATE_MS, _LATE_SHARE * ttft_ms):
            warnings.append(
                f"The load generator itself fell behind: 1% of requests left over {late_ms:,.0f} ms late, which their "
                "latencies include. Give it a core of its own."
            )
        if (busy := np.nansum([self.samples[name][:1] for name in ("running", "waiting")])) > 0:
            warnings.append(f"The server had {busy:,.0f} other requests when this run began.")
        return warnings + (self._doubts_on_lengths() if self._done else [])

    def _most_answered(self) -> int:
        """The most requests that were between their first token and their last at once."""
        begun = (first_ns := self.log.column("admitted_ns")) >= 0
        first_ns, last_ns = np.sort(first_ns[begun]), np.sort(self.log.column("finish_ns")[begun])
        return int((np.arange(1, len(first_ns) + 1) - np.searchsorted(last_ns, first_ns)).max(initial=0))

    def _doubts_on_lengths(self) -> list[str]:
        rows, doubts = [row for row, _ in self._done], []
        if untold := sum(own.output_tokens is None for _, own in self._done):
            doubts.append(f"The server gave no usage for {untold:,} answers. Their chunks count as tokens.")
        asked, wanted = self._workload.input_tokens[rows], self._workload.output_tokens[rows]
        inputs, outputs = (
            self.log.column(name)[self.log.column("ending") < REJECTED] for name in ("input_tokens", "output_tokens")
        )
        for what, got, stated in (("Prompts", inputs, asked), ("Answers", outputs, wanted)):
            if (off := np.abs(got - stated).sum() / stated.sum()) > _TOLERATED_SHARE:
                doubts.append(
                    f"{what} differ from their stated lengths by {off:.0%}. They have {got.mean():,.0f} tokens on "
                    f"average, against {stated.mean():,.0f}."
                )
        if outputs.sum() < wanted.sum() and any(exchange.ending == STOP for _, exchange in self._done):
            doubts.append("Some answers stopped before their stated length, so the server did not ignore EOS.")
        if self._chunks < (1 - _MERGED_SHARE) * outputs.sum():
            doubts.append(
                f"A chunk held {outputs.sum() / self._chunks:.2g} tokens on average. The gaps within one count as 0, "
                "so ITL percentiles are not those of the server's steps."
            )
        return doubts

    def _log(self, origin_ns: int) -> ReplicaLog:
        """The first token stands in for the admission, which came no later."""
        log, all_times_ns = ReplicaLog(), list[int]()
        for number, (row, exchange) in enumerate(zip(self.rows.tolist(), self._exchanges, strict=True)):
            wanted, ending, times_ns = (
                self._workload.output_tokens.item(row),
                exchange.ending,
                exchange.token_times_ns(),
            )
            request = Request(number, exchange.input_tokens or self._workload.input_tokens.item(row), wanted)
            request.finish_ns, request.cached_tokens = exchange.ended_ns - origin_ns, exchange.cached_tokens or 0
            if times_ns:
                request.first_admitted_ns = times_ns[0] - origin_ns
                request.receive(len(all_times_ns), len(times_ns))
                request.length = request.prompt_tokens + (exchange.output_tokens or len(times_ns))
                all_times_ns += times_ns
            if ending < REJECTED:
                request.finish_ns = times_ns[-1] - origin_ns
                self._ttfts_ns.append(times_ns[0] - exchange.sent_ns)
                self._chunks += len(times_ns)
            log.finished(
                request,
                CUT_SHORT if ending == LENGTH and exchange.output_tokens and request.output_tokens < wanted else ending,
            )
        log.seen_at(np.array(all_times_ns, dtype=np.int64) - origin_ns)
        return log
