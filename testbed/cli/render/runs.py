"""Prints a study's heading and its trust, and the figures of a single run."""

from collections.abc import Sequence
from typing import Any

from testbed.cli.render.explanation import show_explanation
from testbed.cli.render.study import place_of, show_study, show_sweep
from testbed.cli.render.terminal import say, show_facts, show_table, show_warnings
from testbed.results.metrics.holding import capacity_bounds
from testbed.results.report.describe import describe_deployment, describe_engine, describe_load
from testbed.results.report.run_report import (
    bounds_text,
    breakdown_sheets,
    latency_sheet,
    overview_lines,
    trust_lines,
    verdict_text,
)
from testbed.results.report.text import number, percent, printable, setting_text
from testbed.results.run import Run


def show_heading(run: Run) -> None:
    say(describe_deployment(run), "bold")
    say(describe_load(run))
    say(describe_engine(run))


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
        _show_bounds(runs)
    for line in trust_lines(runs):
        say(line)
    for run in runs:
        if "explain" in run.summary:
            if len(runs) > 1:
                say(f"\nAt {place_of(run)}", "bold")
            show_explanation(run.summary["explain"])
    show_sweep(runs)
    if path := runs[0].path:
        say(f"Stored in {path if len(runs) == 1 else path.parent}")


def _show_capacity(summary: dict[str, Any]) -> None:
    if not (capacity := summary.get("capacity")):
        return
    if capacity["rate"] is None:
        if capacity["estimate"]:
            say(f"\n{capacity['reason']} One of them:", "bold yellow")
        else:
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


def _show_bounds(runs: Sequence[Run]) -> None:
    """Says for each configuration of a sweep where it stops holding."""
    sweeps: dict[str, dict[float, list[dict[str, Any]]]] = {}
    for summary in (run.summary for run in runs):
        if summary["request_rate"] is not None and "capacity" not in summary:
            by_rate = sweeps.setdefault(setting_text(summary["grid"]), {})
            by_rate.setdefault(summary["request_rate"], []).append(summary)
    for label, by_rate in sweeps.items():
        if len(by_rate) > 1:
            text = bounds_text(capacity_bounds(by_rate))
            say(f"{label}: {text}" if label else text, "bold")


def _show_one(run: Run) -> None:
    show_table(*latency_sheet(run.summary))
    show_facts(overview_lines(run))
    for verdict in run.summary["slos"]:
        say(f" {'SLO':<12} {printable(verdict_text(verdict))}", "green" if verdict["met"] else "red")
    for sheet in (sheets := breakdown_sheets(run.summary)):
        show_table(*sheet)
    if not sheets:
        say()
