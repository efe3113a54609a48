"""The figures of one run, under the names that `vllm bench serve` gives them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.results.distribution import Distribution
from testbed.results.records import ABORTED, CUT_SHORT, REJECTED, Records, Table, latencies_ns
from testbed.results.slo import Slo
from testbed.results.steadiness import is_steady

STATISTICS = {"mean": None, "median": 0.5, "p90": 0.9, "p99": 0.99}


def latency_key(statistic: str, metric: str) -> str:
    return f"{statistic}_{'e2el' if metric == 'e2e' else metric}_ms"


def summarize(records: Records, slos: Sequence[Slo], *, closed_loop: bool, max_model_len: int) -> dict[str, Any]:
    """Latencies and token counts are of completed requests. An undefined figure is None."""
    requests = records.requests
    done = requests["ending"] < REJECTED
    completed, missed = int(done.sum()), int((~done).sum())
    duration_s = int(requests["finish_ns"].max() - requests["due_ns"].min()) / NS_PER_S
    output_tokens = int(requests["output_tokens"][done].sum())

    def per_second(count: int) -> float | None:
        return count / duration_s if duration_s else None

    summary: dict[str, Any] = {
        "completed": completed,
        "failed": int((requests["ending"] == ABORTED).sum()),
        "rejected": int((requests["ending"] == REJECTED).sum()),
        "duration": duration_s,
        "total_input_tokens": int(requests["input_tokens"][done].sum()),
        "total_output_tokens": output_tokens,
        "request_throughput": per_second(completed),
        "output_throughput": per_second(output_tokens),
        "request_goodput": per_second(int(requests["good"].sum())) if slos else None,
    }
    samples = {metric: Distribution(values[~np.isnan(values)]) for metric, values in latencies_ns(requests).items()}
    samples["itl"] = records.gaps
    for metric in ("ttft", "tpot", "itl", "e2e"):
        for statistic, quantile in STATISTICS.items():
            summary[latency_key(statistic, metric)] = _ms(samples[metric].statistic(quantile))
    largest_gaps = requests["max_gap_ns"][done]
    largest_gaps = largest_gaps[largest_gaps >= 0]
    summary["p99_max_itl_ms"] = _ms(Distribution(largest_gaps).statistic(0.99))

    verdicts = []
    for slo in slos:
        sample, misses = samples[slo.metric], missed
        if slo.metric == "itl":
            # A request that did not complete weighs as many infinite gaps as the others have on average.
            misses *= max(1, round(len(sample) / max(1, completed)))
            if slo.statistic == "max":
                sample = Distribution(largest_gaps)
        value_ns = sample.with_misses(misses).statistic(slo.quantile)
        verdicts.append({"slo": str(slo), "value_ms": _ms(value_ns), "met": (value_ns or 0) <= slo.limit_ns})
    steady = None if closed_loop else is_steady(requests)
    return summary | {
        "num_preemptions": int(requests["preemptions"].sum()),
        "cached_tokens": int(requests["cached_tokens"].sum()),
        "steady": steady,
        "slo_met": all(verdict["met"] for verdict in verdicts) if slos else None,
        "slos": verdicts,
        "warnings": _warnings(requests, slos, samples, steady, max_model_len),
    }


def _ms(value_ns: float | None) -> float | None:
    return None if value_ns is None or math.isinf(value_ns) else value_ns / NS_PER_MS


def _warnings(
    requests: Table,
    slos: Sequence[Slo],
    samples: dict[str, Distribution],
    steady: bool | None,
    max_model_len: int,
) -> list[str]:
    warnings = []
    sent = len(requests["ending"])
    if rejected := np.count_nonzero(requests["ending"] == REJECTED):
        warnings.append(
            f"{rejected} of {sent} requests were rejected: the prompt is not shorter than "
            f"--max-model-len, which is {max_model_len}."
        )
    if cut := np.count_nonzero(requests["ending"] == CUT_SHORT):
        warnings.append(f"{cut} of {sent} answers were cut short at --max-model-len, which is {max_model_len}.")
    lateness_ns = requests["sent_ns"] - requests["due_ns"]
    if late := np.count_nonzero(lateness_ns):
        warnings.append(
            f"{late} of {sent} requests left late, by up to {lateness_ns.max() / NS_PER_MS:,.0f} ms, because of "
            "--max-concurrency. Their latencies include that wait."
        )
    if steady is False:
        warnings.append("The backlog kept growing, so a longer run at this rate would show worse latencies.")
    for slo in slos:
        if not len(samples[slo.metric]) and sent > rejected:
            warnings.append(f"{slo} was not tested: no request has such a latency.")
        elif sent < slo.samples_needed:
            warnings.append(
                f"{sent} requests are too few to judge {slo}: showing {slo.statistic[1:]}% at 95% confidence "
                f"takes {slo.samples_needed} requests with no miss."
            )
    return warnings
