"""One run's figures in words and tables, for the terminal and the dashboard."""

from collections.abc import Sequence
from typing import Any

from testbed.results.metrics.holding import Bounds
from testbed.results.metrics.sample import STATISTICS, latency_key
from testbed.results.report.text import METRIC_TITLES, Sheet, number, percent
from testbed.results.run import Run

Json = dict[str, Any]
_OF_THE_CACHE = {"cached_tokens": "tokens hit", "num_preemptions": "preemptions"}


def rate_text(run: Run) -> str:
    """A trace's own rate, or the one asked for."""
    rate = run.summary["request_rate"]
    return "inf" if rate is None else number(rate)


def latency_sheet(summary: Json) -> Sheet:
    rows = [
        [
            title,
            *(number(summary[latency_key(statistic, metric)]) for statistic in STATISTICS),
            _interval(summary["intervals"][latency_key("p99", metric)], summary["request_rate"] is not None),
        ]
        for metric, title in METRIC_TITLES.items()
    ]
    return Sheet(["Latency (ms)", *STATISTICS, "95% interval\nof the p99"], rows)


def facts_of(run: Run) -> dict[str, str]:
    summary = run.summary
    steady = {True: "yes", False: "no", None: "too short to tell"}[summary["steady"]]
    lines = {
        "Requests": f"{summary['completed']:,} completed, {summary['rejected']:,} rejected, "
        f"{summary['failed']:,} failed in {number(summary['duration'])} s",
        "Throughput": f"{number(summary['request_throughput'])} requests/s, "
        f"{number(summary['output_throughput'])} output tokens/s, "
        f"{number(summary['total_token_throughput'])} tokens/s in all",
        "KV cache": ", ".join(
            f"{summary[key]:,} {what}" for key, what in _OF_THE_CACHE.items() if summary[key] is not None
        )
        or "the server does not tell",
        "Longest gap": f"{number(summary['p99_max_itl_ms'])} ms at the p99 of requests",
    }
    if summary["request_rate"] is not None and run.config["rate_shape"] == "flat":
        lines["Steady"] = f"{steady}, at {rate_text(run)} requests/s"
    if times := summary.get("percentiles"):
        lines["A batch"] = (
            f"mean {number(summary['avg_latency'])} s, median {number(times['50'])} s, p99 {number(times['99'])} s"
        )
    elif "percentiles" in summary:
        lines["A batch"] = "none was completed in full"
    if run.is_remote:
        lines["Sent late by"] = (
            f"{number(summary['p99_lateness_ms'])} ms at the p99, and {number(summary['max_lateness_ms'])} ms at most"
        )
    if window := summary["window"]:
        lines["Judged on"] = f"requests due from {number(window['from_s'])} to {number(window['to_s'])} s"
    if summary["slos"]:
        lines["Goodput"] = f"{number(summary['request_goodput'])} requests/s"
    return lines | _cluster_facts(summary)


def verdict_text(verdict: Json) -> str:
    value = "" if verdict["value_ms"] is None else f" at {number(verdict['value_ms'])} ms"
    value += "" if verdict["clear"] or not verdict["interval_ms"] else ", which is within noise"
    whose = "" if verdict["tenant"] is None else f" for {verdict['tenant']}"
    return f"{verdict['slo']}{whose} {'met' if verdict['met'] else 'missed'}{value}"


def bounds_text(bounds: Bounds) -> str:
    """Says what the runs of one configuration at several rates show of its capacity."""
    held = f"Holds at {number(bounds.holds_at)} requests/s" if bounds.holds_at else "No rate is shown to hold"
    failed = f", and fails at {number(bounds.fails_at)}" if bounds.fails_at else ""
    if bounds.fails_at and not bounds.holds_at:
        failed = f", and {number(bounds.fails_at)} requests/s fails"
    if not bounds.undecided:
        return f"{held}{failed}."
    rates = ", ".join(map(number, bounds.undecided))
    return f"{held}{failed}. The runs at {rates} requests/s cannot tell: make them longer, or use --find-capacity."


def part_sheets(summary: Json) -> list[Sheet]:
    """By tenant and by prompt length, where there are several."""
    columns = {
        "Completed": "completed",
        "Mean TTFT\nms": "mean_ttft_ms",
        "p99 TTFT\nms": "p99_ttft_ms",
        "Mean TPOT\nms": "mean_tpot_ms",
        "p99 e2e\nms": "p99_e2el_ms",
    } | ({"Goodput\nreq/s": "request_goodput"} if summary["slos"] else {})
    lengths = {f"{own['min_input_tokens']:,}-{own['max_input_tokens']:,}": own for own in summary["by_prompt_length"]}
    tables = {"Tenant": {own["tenant"]: own for own in summary["by_tenant"]}, "Prompt tokens": lengths}
    return [
        Sheet(
            [title, *columns], [[name, *(number(own[key]) for key in columns.values())] for name, own in parts.items()]
        )
        for title, parts in tables.items()
        if len(parts) > 1
    ]


def trust_lines(runs: Sequence[Run]) -> list[str]:
    """The simulated run that is trusted least speaks for all."""
    summaries, lines = [run.summary for run in runs if run.backend == "sim"] or [{}], []
    summary = next((own for own in summaries if not own.get("error_band")), summaries[0])
    if band := summary.get("error_band"):
        ranges = []
        for key, title in (("mean_ttft_ms", "mean TTFT"), ("mean_tpot_ms", "mean TPOT")):
            if key in band and len(runs) == 1:
                ranges.append(f"{title} {number(band[key][0])} to {number(band[key][1])} ms")
            elif key in band:
                low, high = (percent(edge / summary[key] - 1, signed=True) for edge in band[key])
                ranges.append(f"{title} {low} to {high}")
        lines.append(f"Error band, which held for {band['coverage']:.0%} of measured runs: {', '.join(ranges)}.")
    return lines + unvalidated_lines(summary)


def unvalidated_lines(summary: Json) -> list[str]:
    return [f"Unvalidated: {'; '.join(causes[:2])}."] if (causes := summary.get("unvalidated")) else []


def _interval(bounds: list[float | None] | None, paced: bool) -> str:
    if bounds is None or bounds[1] is None:
        return "too few samples" if paced or bounds else "-"
    return f"{number(bounds[0])} to {number(bounds[1])}"


def _cluster_facts(summary: Json) -> dict[str, str]:
    facts = {}
    if summary["retries"] or summary.get("replica_failures"):
        facts["Faults"] = f"{summary['replica_failures']:,} replica failures, {summary['retries']:,} retries"
    if summary["swapped_tokens"] or summary.get("tier_tokens"):
        loaded = summary.get("tier_tokens", 0)
        facts["Offloaded"] = f"{summary['swapped_tokens']:,} tokens swapped out, {loaded:,} hit in the second tier"
    if drafts := summary.get("draft_tokens"):
        # A server's run has only the totals.
        rates = summary.get("acceptance_by_position")
        by_position = f"; by position {', '.join(map(percent, rates))}" if rates else ""
        facts["Drafts"] = (
            f"{summary['accepted_tokens']:,} of {drafts:,} accepted, for {number(summary['mean_accepted_length'])} "
            f"tokens a step with drafts{by_position}"
        )
    if delay_ms := summary.get("mean_kv_transfer_ms"):
        facts["KV link"] = f"{percent(summary['kv_link_utilization'])} busy, and adds {number(delay_ms)} ms on average"
    if hours := summary.get("gpu_hours"):
        idle = [
            f", {percent(own / hours)} {state}"
            for state, own in summary["gpu_hours_by_state"].items()
            if state != "serving"
        ]
        peak = f", at most {summary['peak_replicas']} replicas" if idle else ""
        facts["GPU-hours"] = f"{number(hours)}{''.join(idle)}{peak}"
    if (price := summary.get("usd_per_million_tokens")) is not None:
        assumed = ", at an assumed --gpu-price" * summary["price_assumed"]
        output = number(summary["usd_per_million_output_tokens"])
        facts["Cost"] = f"${number(price)} a million tokens in and out, or ${output} a million out{assumed}"
    return facts
