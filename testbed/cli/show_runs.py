"""Prints one run, or a sweep."""

from collections.abc import Sequence

from testbed.cli.show_explanation import show_explanation
from testbed.cli.terminal import number, percent, say, show_table, show_warnings, yes_no
from testbed.results.describe import describe_deployment, describe_load
from testbed.results.run import Run
from testbed.results.summary import STATISTICS, latency_key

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
    if len(runs) == 1:
        _show_one(runs[0])
        show_warnings(runs[0].summary["warnings"])
    else:
        _show_sweep(runs)
    _show_trust(runs)
    for run in runs:
        if "explain" in run.summary:
            if len(runs) > 1:
                say(f"\nAt {_rate(run)} requests/s", "bold")
            show_explanation(run.summary["explain"])
    if path := runs[0].path:
        say(f"Stored in {path if len(runs) == 1 else path.parent}")


def _show_trust(runs: Sequence[Run]) -> None:
    summary = runs[0].summary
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


def _rate(run: Run) -> str:
    rate = run.summary["request_rate"]
    return "inf" if rate is None else number(rate)


def _show_one(run: Run) -> None:
    summary = run.summary
    show_table(
        ["Latency (ms)", *STATISTICS],
        [
            [title, *(number(summary[latency_key(statistic, metric)]) for statistic in STATISTICS)]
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
    if summary["request_rate"] is not None:
        lines["Steady"] = f"{steady}, at {_rate(run)} requests/s"
    if summary["slos"]:
        lines["Goodput"] = f"{number(summary['request_goodput'])} requests/s"
    for title, text in lines.items():
        say(f" {title:<12} {text}")
    for verdict in summary["slos"]:
        value = "" if verdict["value_ms"] is None else f" at {number(verdict['value_ms'])} ms"
        met = verdict["met"]
        say(f" {'SLO':<12} {verdict['slo']} {'met' if met else 'missed'}{value}", "green" if met else "red")
    say()


def _show_sweep(runs: Sequence[Run]) -> None:
    columns = {
        "Done\nreq/s": "request_throughput",
        "Output\ntok/s": "output_throughput",
        "p99 TTFT\nms": "p99_ttft_ms",
        "p99 ITL\nms": "p99_itl_ms",
        "p99 e2e\nms": "p99_e2el_ms",
    }
    verdicts = {"Steady": "steady"}
    if runs[0].summary["slos"]:
        columns["Goodput\nreq/s"] = "request_goodput"
        verdicts["SLO\nmet"] = "slo_met"
    rows = [
        [
            _rate(run),
            *(number(run.summary[key]) for key in columns.values()),
            *(yes_no(run.summary[key]) for key in verdicts.values()),
        ]
        for run in runs
    ]
    show_table(["Sent\nreq/s", *columns, *verdicts], rows, text_columns=0)
    rates: dict[str, list[str]] = {}
    for run in runs:
        for warning in run.summary["warnings"]:
            rates.setdefault(warning, []).append(_rate(run))
    show_warnings(
        text if len(at) == len(runs) else f"At {', '.join(at)} requests/s: {text}" for text, at in rates.items()
    )
