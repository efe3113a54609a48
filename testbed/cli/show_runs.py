"""Prints a study's heading and its trust, and the figures of a single run."""

from collections.abc import Sequence
from typing import Any

from testbed.cli.show_explanation import show_explanation
from testbed.cli.show_study import place_of, rate_text, show_study
from testbed.cli.terminal import number, percent, say, show_facts, show_table, show_warnings
from testbed.results.describe import describe_deployment, describe_load
from testbed.results.run import Run
from testbed.results.sample import STATISTICS, latency_key

_METRICS = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "End to end"}


def show_heading(run: Run) -> None:
    engine = run.info["engine"]
    say(describe_deployment(run), "bold")
    say(describe_load(run))
    say(
        f"{run.config['scheduler']} scheduler, {engine['max_num_batched_tokens']:,} tokens and "
        f"{engine['max_num_seqs']:,} sequences a step, {engine['num_blocks']:,} KV blocks of {engine['block_size']}"
    )


def show_runs(runs: Sequence[Run]) -> None:
    show_heading(runs[0])
    if runs[0].summary["grid"]:
        say("That is the first configuration. The others differ from it as the table says.")
    if len(runs) == 1:
        _show_capacity(runs[0].summary)
        _show_one(runs[0])
        show_warnings(runs[0].summary["warnings"])
    else:
        show_study(runs)
    _show_trust(runs)
    for run in runs:
        if "explain" in run.summary:
            if len(runs) > 1:
                say(f"\nAt {place_of(run)}", "bold")
            show_explanation(run.summary["explain"])
    if path := runs[0].path:
        say(f"Stored in {path if len(runs) == 1 else path.parent}")


def _show_trust(runs: Sequence[Run]) -> None:
    # The run that is trusted least speaks for all.
    summary = next((run for run in runs if not run.summary.get("error_band")), runs[0]).summary
    if band := summary.get("error_band"):
        ranges = []
        for key, title in (("mean_ttft_ms", "mean TTFT"), ("mean_tpot_ms", "mean TPOT")):
            if key in band and len(runs) == 1:
                ranges.append(f"{title} {number(band[key][0])} to {number(band[key][1])} ms")
            elif key in band:
                low, high = (percent(edge / summary[key] - 1, signed=True) for edge in band[key])
                ranges.append(f"{title} {low} to {high}")
        say(f"Error band, which held for {band['coverage']:.0%} of measured runs: {', '.join(ranges)}.")
    if unvalidated := summary.get("unvalidated"):
        say(f"Unvalidated: {'; '.join(unvalidated[:2])}.")


def _interval(bounds: list[float | None] | None, paced: bool) -> str:
    if bounds is None or bounds[1] is None:
        return "too few samples" if paced or bounds else "-"
    return f"{number(bounds[0])} to {number(bounds[1])}"


def _show_capacity(summary: dict[str, Any]) -> None:
    if not (capacity := summary.get("capacity")):
        return
    if capacity["rate"] is None:
        say(f"\nNo rate holds. {capacity['reason']} The slowest run:", "bold red")
        return
    low, high = (number(capacity[side]) if capacity[side] else "unknown" for side in ("low", "high"))
    speed_up = f", or {number(capacity['speed_up'])} times the trace" if "speed_up" in capacity else ""
    say(f"\nCapacity: {number(capacity['rate'])} requests/s{speed_up}", "bold green")
    say(
        f"It clearly holds at {low} and clearly fails at {high}, from {len(capacity['runs'])} runs. What binds: "
        f"{capacity['binds']}."
    )
    if worst := capacity.get("worst_five_minutes"):
        say(
            f"The worst five minutes, from {number(worst['from_s'])} s: {number(worst['request_rate'])} requests/s, "
            f"{percent(worst['good_share'])} good, p99 TTFT {number(worst['p99_ttft_ms'])} ms, "
            f"p99 e2e {number(worst['p99_e2el_ms'])} ms."
        )
    say("The fastest run that held:")


def _show_one(run: Run) -> None:
    summary = run.summary
    show_table(
        ["Latency (ms)", *STATISTICS, "95% interval\nof the p99"],
        [
            [
                title,
                *(number(summary[latency_key(statistic, metric)]) for statistic in STATISTICS),
                _interval(summary["intervals"][latency_key("p99", metric)], summary["request_rate"] is not None),
            ]
            for metric, title in _METRICS.items()
        ],
    )
    steady = {True: "yes", False: "no", None: "too short to tell"}[summary["steady"]]
    lines = {
        "Requests": f"{summary['completed']:,} completed, {summary['rejected']:,} rejected, "
        f"{summary['failed']:,} failed in {number(summary['duration'])} s",
        "Throughput": f"{number(summary['request_throughput'])} requests/s, "
        f"{number(summary['output_throughput'])} output tokens/s",
        "KV cache": f"{summary['cached_tokens']:,} tokens hit, {summary['num_preemptions']:,} preemptions",
        "Longest gap": f"{number(summary['p99_max_itl_ms'])} ms at the p99 of requests",
    }
    if summary["request_rate"] is not None and run.config["rate_shape"] == "flat":
        lines["Steady"] = f"{steady}, at {rate_text(run)} requests/s"
    if window := summary["window"]:
        lines["Judged on"] = f"requests due from {number(window['from_s'])} to {number(window['to_s'])} s"
    if summary["slos"]:
        lines["Goodput"] = f"{number(summary['request_goodput'])} requests/s"
    show_facts(lines | _cluster_facts(summary))
    for verdict in summary["slos"]:
        value = "" if verdict["value_ms"] is None else f" at {number(verdict['value_ms'])} ms"
        value += "" if verdict["clear"] or not verdict["interval_ms"] else ", which is within noise"
        met, whose = verdict["met"], "" if verdict["tenant"] is None else f" for {verdict['tenant']}"
        say(f" {'SLO':<12} {verdict['slo']}{whose} {'met' if met else 'missed'}{value}", "green" if met else "red")
    lengths = {f"{own['min_input_tokens']:,}-{own['max_input_tokens']:,}": own for own in summary["by_prompt_length"]}
    tables = {"Tenant": {own["tenant"]: own for own in summary["by_tenant"]}, "Prompt tokens": lengths}
    for title, parts in (shown := {title: parts for title, parts in tables.items() if len(parts) > 1}).items():
        _show_parts(title, parts, bool(summary["slos"]))
    if not shown:
        say()


def _cluster_facts(summary: dict[str, Any]) -> dict[str, str]:
    facts = {}
    if summary["retries"] or summary.get("replica_failures"):
        facts["Faults"] = f"{summary['replica_failures']:,} replica failures, {summary['retries']:,} retries"
    if summary["swapped_tokens"] or summary.get("tier_tokens"):
        loaded = summary.get("tier_tokens", 0)
        facts["Offloaded"] = f"{summary['swapped_tokens']:,} tokens swapped out, {loaded:,} hit in the second tier"
    if drafts := summary.get("draft_tokens"):
        facts["Drafts"] = f"{summary['accepted_tokens']:,} of {drafts:,} accepted"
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


def _show_parts(title: str, parts: dict[str, dict[str, Any]], judged: bool) -> None:
    columns = {
        "Completed": "completed",
        "Mean TTFT\nms": "mean_ttft_ms",
        "p99 TTFT\nms": "p99_ttft_ms",
        "Mean TPOT\nms": "mean_tpot_ms",
        "p99 e2e\nms": "p99_e2el_ms",
    } | ({"Goodput\nreq/s": "request_goodput"} if judged else {})
    show_table(
        [title, *columns], [[name, *(number(own[key]) for key in columns.values())] for name, own in parts.items()]
    )
