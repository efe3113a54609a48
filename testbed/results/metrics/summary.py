"""The figures of one run, under the names that `vllm bench serve` gives them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.results.metrics.holding import SHORT_FOR_CONVERSATIONS
from testbed.results.metrics.sample import Sample
from testbed.results.metrics.steadiness import steadiness
from testbed.results.metrics.window import conversation_ns
from testbed.results.records import CUT_SHORT, ENDINGS, REJECTED, Records, Table

# The first lengths of the classes of prompts.
_PROMPT_EDGES = (1, 128, 512, 2048, 8192, 32_768)


def summarize(
    records: Records, *, pace: Literal["flat", "shaped", "closed"], max_model_len: int | None
) -> dict[str, Any]:
    """Latencies and token counts are of completed requests. An undefined figure is None.

    In a trimmed run, counts and totals are of all requests, and rates and latencies of those in the window.
    """
    requests, asked, window = records.requests, records.asked, records.window
    counted = window.holds(requests["due_ns"]) if window else None
    all_classes = range(len(asked.classes))
    everyone = Sample(records, None, all_classes)
    judged = Sample(records, counted, all_classes) if window else everyone
    duration_s = int(requests["finish_ns"].max() - requests["due_ns"].min()) / NS_PER_S
    judged_s = (window.to_ns - window.from_ns) / NS_PER_S if window else duration_s

    def among(rows: NDArray[np.bool_], classes: Sequence[int] = ()) -> Sample:
        return Sample(records, rows if counted is None else rows & counted, classes)

    def per_second(count: int) -> float | None:
        return count / judged_s if judged_s else None

    def part(sample: Sample, slos: Sequence[object]) -> dict[str, Any]:
        rates = {
            "request_throughput": per_second(sample.completed),
            "output_throughput": per_second(sample.output_tokens),
        }
        goodput = {"request_goodput": per_second(sample.good) if slos else None}
        return {**sample.counts(), **rates, **goodput, **sample.latency_figures()}

    classes = asked.class_of(requests["id"])
    tenants = [(*asked.tenants[tenant], among(classes == own, [own])) for own, tenant in enumerate(asked.listed, 1)]
    own_tests = [(sample, slo, name) for name, slos, sample in tenants for slo in slos]
    under_study = [0, *(own for own, (_, slos, _) in enumerate(tenants, 1) if not slos)]
    others = among(np.isin(classes, under_study), under_study) if own_tests else judged
    tests = [*((others, slo, None) for slo in asked.slos), *own_tests]
    verdicts = [sample.verdict(slo, name) for sample, slo, name in tests]

    by_length = []
    sizes = np.searchsorted(_PROMPT_EDGES, requests["input_tokens"], "right")
    for size in (present := np.flatnonzero(np.bincount(sizes))):
        lengths = requests["input_tokens"][rows := sizes == size]
        figures = part(among(rows) if len(present) > 1 else judged, verdicts)
        bounds = {"min_input_tokens": int(lengths.min()), "max_input_tokens": int(lengths.max())}
        by_length.append(bounds | {key: value for key, value in figures.items() if "_itl_" not in key or "max" in key})

    steady, growth = steadiness(requests) if pace == "flat" else (None, None)
    warnings = _warnings(requests, everyone, "" if window else pace, steady, max_model_len)
    if asked.trim and not (window and window.long_enough):
        warnings.append("The run is too short to reach a steady state, so some of its warm-up and drain count.")
    spans_ns = {"from_s": window.from_ns, "to_s": window.to_ns, "wanted_s": window.wanted_ns} if window else {}
    return {
        **part(judged, verdicts),
        **everyone.counts(),
        "duration": duration_s,
        "total_input_tokens": everyone.input_tokens,
        "total_output_tokens": everyone.output_tokens,
        "total_token_throughput": per_second(judged.input_tokens + judged.output_tokens),
        "good_share": judged.good / judged.sent,
        "intervals": judged.intervals(),
        "window": {name: span_ns / NS_PER_S for name, span_ns in spans_ns.items()} or None,
        "retries": int(requests["attempts"].sum()) - everyone.sent,
        "num_preemptions": int(requests["preemptions"].sum()),
        "cached_tokens": int(requests["cached_tokens"].sum()),
        "peak_running": records.largest["sequences"],
        "steady": steady,
        "backlog_growth": growth._asdict() if growth else None,
        "slo_met": all(verdict["met"] for verdict in verdicts) if verdicts else None,
        "slos": verdicts,
        "by_tenant": [{"tenant": name, **part(sample, slos or asked.slos)} for name, slos, sample in tenants],
        "by_prompt_length": by_length,
        "warnings": warnings + [doubt for sample, slo, name in tests for doubt in sample.doubts(slo, name)],
    }


def _warnings(
    requests: Table, everyone: Sample, pace: str, steady: bool | None, max_model_len: int | None
) -> list[str]:
    warnings, sent = [], everyone.sent
    limit = f"--max-model-len, which is {max_model_len}" if max_model_len else "the server's limit"
    for ending, count in enumerate(everyone.endings):
        status, reason = ENDINGS[ending]
        if count and ending == CUT_SHORT:
            warnings.append(f"{count} of {sent} answers were cut short at {limit}.")
        elif count and ending >= REJECTED:
            reason = reason.replace("max_model_len", limit)
            warnings.append(
                f"{count} of {sent} requests {'were rejected' if status == 'rejected' else status}: {reason}."
            )
    lateness_ns = requests.get("released_ns", requests["sent_ns"]) - requests["due_ns"]
    if late := np.count_nonzero(lateness_ns):
        warnings.append(
            f"{late} of {sent} requests left late, by up to {lateness_ns.max() / NS_PER_MS:,.0f} ms, because of "
            "--max-concurrency. Their latencies include that wait."
        )
    if lasting_ns := conversation_ns(requests):
        span_ns = int(np.ptp(requests["due_ns"][requests["pause_ns"] < 0]))
        if pace == "shaped":
            due_ns = np.sort(requests["due_ns"])
            peak = (np.searchsorted(due_ns, due_ns + 10 * NS_PER_S) - np.arange(sent)).max() / 10
            warnings.append(
                "--rate-shape moves the starts of conversations, and their later turns lag. "
                f"The busiest ten seconds had {peak:,.1f} requests/s."
            )
        elif pace == "flat" and 0 < span_ns < 4 * lasting_ns:
            warnings.append(SHORT_FOR_CONVERSATIONS)
    if steady is False and not sum(everyone.endings[REJECTED + 1 :]):
        warnings.append("The backlog kept growing, so a longer run at this rate would show worse latencies.")
    return warnings
