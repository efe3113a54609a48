"""The figures of one run, under the names that `vllm bench serve` gives them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.config.slo import Slo
from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.results.distribution import Distribution
from testbed.results.records import ABORTED, CUT_SHORT, ENDINGS, REJECTED, Records, Table, latencies_ns
from testbed.results.steadiness import conversation_ns, is_steady

STATISTICS = {"mean": None, "median": 0.5, "p90": 0.9, "p99": 0.99}
# The first lengths of the classes of prompts.
_PROMPT_EDGES = (1, 128, 512, 2048, 8192, 32_768)
_JUDGED = ("ending", "good", "due_ns", "first_token_ns", "finish_ns", "output_tokens", "max_gap_ns")


def latency_key(statistic: str, metric: str) -> str:
    return f"{statistic}_{'e2el' if metric == 'e2e' else metric}_ms"


class Sample:
    """Some of a run's requests. Their latencies are those of the completed ones."""

    def __init__(self, requests: Table, rows: NDArray[np.bool_] | None, gaps: Distribution | None) -> None:
        self._requests = requests if rows is None else {name: requests[name][rows] for name in _JUDGED}
        self._gaps = gaps
        self.endings = np.bincount(self._requests["ending"], minlength=len(ENDINGS)).tolist()
        self.sent, self.completed = sum(self.endings), sum(self.endings[:REJECTED])
        self.good = int(self._requests["good"].sum())

    @cached_property
    def latencies(self) -> dict[str, Distribution]:
        samples = {
            name: Distribution(values[~np.isnan(values)]) for name, values in latencies_ns(self._requests).items()
        }
        largest = self._requests["max_gap_ns"][self._requests["ending"] < REJECTED]
        return (
            samples
            | {"max_itl": Distribution(largest[largest >= 0])}
            | ({} if self._gaps is None else {"itl": self._gaps})
        )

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

    def verdict(self, slo: Slo, tenant: str | None) -> dict[str, Any]:
        sample, misses = self.latencies[slo.metric], self.sent - self.completed
        if slo.metric == "itl":
            # A request that did not complete weighs as many infinite gaps as the others have on average.
            misses *= max(1, round(len(sample) / max(1, self.completed)))
            if slo.statistic == "max":
                sample = self.latencies["max_itl"]
        value_ns = sample.with_misses(misses).statistic(slo.quantile)
        figures = {"value_ms": _ms(value_ns), "limit_ms": slo.limit_ns / NS_PER_MS}
        return {"slo": str(slo), "tenant": tenant, **figures, "met": (value_ns or 0) <= slo.limit_ns}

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


def summarize(records: Records, *, stationary: bool, max_model_len: int) -> dict[str, Any]:
    """Latencies and token counts are of completed requests. An undefined figure is None."""
    requests, asked = records.requests, records.asked
    everyone, done = Sample(requests, None, records.gaps), requests["ending"] < REJECTED
    duration_s = int(requests["finish_ns"].max() - requests["due_ns"].min()) / NS_PER_S
    output_tokens = int(requests["output_tokens"][done].sum())

    def per_second(count: int) -> float | None:
        return count / duration_s if duration_s else None

    def part(sample: Sample, slos: Sequence[object]) -> dict[str, Any]:
        goodput = {"request_goodput": per_second(sample.good) if slos else None}
        return {
            **sample.counts(),
            "request_throughput": per_second(sample.completed),
            **goodput,
            **sample.latency_figures(),
        }

    classes = asked.class_of(requests["id"])
    tenants = [
        (*asked.tenants[tenant], Sample(requests, classes == own, records.class_gaps[own]))
        for own, tenant in enumerate(asked.listed, 1)
    ]
    tests = [(sample, slo, name) for name, slos, sample in tenants for slo in slos]
    under_study = [0, *(own for own, (_, slos, _) in enumerate(tenants, 1) if not slos)]
    gaps = Distribution.joined([records.class_gaps[own] for own in under_study])
    others = Sample(requests, np.isin(classes, under_study), gaps) if tests else everyone
    all_tests = [*((others, slo, None) for slo in asked.slos), *tests]
    verdicts = [sample.verdict(slo, name) for sample, slo, name in all_tests]

    by_length = []
    sizes = np.searchsorted(_PROMPT_EDGES, requests["input_tokens"], "right")
    for size in (present := np.flatnonzero(np.bincount(sizes))):
        rows = sizes == size
        lengths = requests["input_tokens"][rows]
        figures = part(Sample(requests, rows, None) if len(present) > 1 else everyone, verdicts)
        bounds = {"min_input_tokens": int(lengths.min()), "max_input_tokens": int(lengths.max())}
        by_length.append(
            bounds | {key: value for key, value in figures.items() if "_itl_" not in key or "max_itl" in key}
        )

    steady = is_steady(requests) if stationary else None
    doubts = [doubt for sample, slo, name in all_tests for doubt in sample.doubts(slo, name)]
    return {
        **everyone.counts(),
        "duration": duration_s,
        "total_input_tokens": int(requests["input_tokens"][done].sum()),
        "total_output_tokens": output_tokens,
        "output_throughput": per_second(output_tokens),
        **part(everyone, verdicts),
        "retries": int(requests["attempts"].sum()) - everyone.sent,
        "num_preemptions": int(requests["preemptions"].sum()),
        "cached_tokens": int(requests["cached_tokens"].sum()),
        "steady": steady,
        "slo_met": all(verdict["met"] for verdict in verdicts) if verdicts else None,
        "slos": verdicts,
        "by_tenant": [{"tenant": name, **part(sample, slos or asked.slos)} for name, slos, sample in tenants],
        "by_prompt_length": by_length,
        "warnings": [*_warnings(requests, everyone, stationary, steady, max_model_len), *doubts],
    }


def _ms(value_ns: float | None) -> float | None:
    return None if value_ns is None or math.isinf(value_ns) else value_ns / NS_PER_MS


def _warnings(
    requests: Table, everyone: Sample, stationary: bool, steady: bool | None, max_model_len: int
) -> list[str]:
    warnings, sent = [], everyone.sent
    for ending, count in enumerate(everyone.endings):
        status, reason = ENDINGS[ending]
        if count and ending == CUT_SHORT:
            warnings.append(f"{count} of {sent} answers were cut short at --max-model-len, which is {max_model_len}.")
        elif count and ending >= REJECTED:
            reason = reason.replace("max_model_len", f"--max-model-len, which is {max_model_len}")
            warnings.append(
                f"{count} of {sent} requests {'were rejected' if status == 'rejected' else status}: {reason}."
            )
    lateness_ns = requests["sent_ns"] - requests["due_ns"]
    if late := np.count_nonzero(lateness_ns):
        warnings.append(
            f"{late} of {sent} requests left late, by up to {lateness_ns.max() / NS_PER_MS:,.0f} ms, because of "
            "--max-concurrency. Their latencies include that wait."
        )
    if lasting_ns := conversation_ns(requests):
        span_ns = int(np.ptp(requests["due_ns"][requests["pause_ns"] < 0]))
        if stationary and 0 < span_ns < 4 * lasting_ns:
            warnings.append(
                "Conversations last over a quarter of the time in which they start, so much of this run had less "
                "load than --request-rate. Make it longer."
            )
    if steady is False:
        warnings.append("The backlog kept growing, so a longer run at this rate would show worse latencies.")
    return warnings
