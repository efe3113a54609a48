"""Prints several runs: a sweep of rates, a grid, or repeats."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from testbed.cli.render.curves import MARKS, show_curves
from testbed.cli.render.terminal import say, show_table, show_warnings
from testbed.config.slo import parse_slos
from testbed.config.units import NS_PER_MS
from testbed.results.metrics.comparison import FIGURE_TITLES
from testbed.results.metrics.sample import latency_key
from testbed.results.report.run_report import rate_text
from testbed.results.report.text import number, setting_text, yes_no
from testbed.results.run import Run

_TITLES = {
    "request_throughput": "Done\nreq/s",
    "output_throughput": "Output\ntok/s",
    "mean_ttft_ms": "Mean TTFT\nms",
    "p99_ttft_ms": "p99 TTFT\nms",
    "p99_itl_ms": "p99 ITL\nms",
    "p99_e2el_ms": "p99 e2e\nms",
    "request_goodput": "Goodput\nreq/s",
    "cached_tokens": "Cached\ntokens",
    "gpu_hours": "GPU\nhours",
    "usd_per_million_tokens": "$ a million\ntokens",
}
# A grid over any of these changes the bill.
_PRICED = ("gpu", "replicas", "prefill_", "decode_", "tensor_", "pipeline_", "autoscale", "min_rep", "max_rep")


def place_of(run: Run) -> str:
    label = [f"{key}={setting_text(value)}" for key, value in run.summary["grid"].items()]
    return " ".join([*label, f"{rate_text(run)} requests/s"])


def show_study(runs: Sequence[Run]) -> None:
    """The repeats of one configuration at one rate make one row."""
    groups = _grouped(runs)
    count = max(map(len, groups))
    axes = list(dict.fromkeys(key for run in runs for key in run.summary["grid"]))
    keys = _keys(runs, bool(axes))
    verdicts = {"Steady": "steady"} | ({"SLO\nmet": "slo_met"} if "request_goodput" in keys else {})

    def place(run: Run) -> list[str]:
        return [*(setting_text(run.summary["grid"].get(axis)) for axis in axes), rate_text(run)]

    rows = [
        [
            *place(group[-1]),
            *(_figure(group[-1], key) for key in keys),
            *(_verdict(group, key) for key in verdicts.values()),
        ]
        for group in groups
    ]
    headers = [
        *(axis.replace("_", "\n").replace(".", "\n") for axis in axes),
        "Sent\nreq/s",
        *map(_TITLES.__getitem__, keys),
    ]
    if "capacity" in runs[0].summary:
        say("\nEach row is the fastest run that held", "bold")
        verdicts = {"Capacity\nreq/s": "", "Clearly\nfails at": ""}
        for row, run in zip(rows, runs, strict=True):
            row[len(headers) :] = [number(run.summary["capacity"][key]) for key in ("rate", "high")]
    if count > 1:
        say(f"\nMeans of {count} seeds, with 95% intervals where they differ", "bold")
    show_table([*headers, *verdicts], rows, len(axes) + 1)
    if paired := [group[-1] for group in groups if group[-1].summary.get("repeats", {}).get("differences")]:
        baseline = " ".join(f"{key}={setting_text(value)}" for key, value in runs[0].summary["grid"].items())
        rows = [
            [*place(run), *(_difference(run.summary["repeats"]["differences"][key]) for key in keys)] for run in paired
        ]
        starred = any(cell.endswith("*") for row in rows for cell in row)
        legend = " A * marks an interval that leaves out zero." if starred else ""
        say(f"Paired differences from {baseline}.{legend}", "bold")
        show_table(headers, rows, len(axes) + 1)
    if len(runs[0].summary["by_tenant"]) > 1:
        keys = [key for key in keys if key in runs[0].summary["by_tenant"][0]]
        rows = [
            [*place(group[-1]), own["tenant"], *(_tenant_figure(group[-1], own, key) for key in keys)]
            for group in groups
            for own in group[-1].summary["by_tenant"]
        ]
        show_table([*headers[: len(axes) + 1], "Tenant", *map(_TITLES.__getitem__, keys)], rows, len(axes) + 2)
    _show_warnings(groups)


def _grouped(runs: Sequence[Run]) -> list[list[Run]]:
    """Gathers each set of repeats, which other runs may separate. Runs of an unfinished set stay by themselves."""
    groups: list[list[Run]] = []
    earlier: dict[str, list[Run]] = {}
    for run in runs:
        same_place = earlier.setdefault(repr((run.summary["grid"], run.config["request_rate"])), [])
        same_place.append(run)
        if repeats := run.summary.get("repeats"):
            groups.append(same_place[-repeats["count"] :])
            del same_place[-repeats["count"] :]
    grouped = {run for group in groups for run in group}
    return groups + [[run] for run in runs if run not in grouped]


def _show_warnings(groups: Sequence[Sequence[Run]]) -> None:
    """Each once, with the configurations that have it, and their rates unless those are all."""
    places: dict[str, dict[str, dict[str, None]]] = {}
    for group in groups:
        grid = setting_text(group[-1].summary["grid"])
        for warning in ("", *(warning for run in group for warning in run.summary["warnings"])):
            places.setdefault(warning, {}).setdefault(grid, {})[rate_text(group[-1])] = None
    everywhere = places.pop("")
    for text, at in places.items():
        named = (
            grid if rates == everywhere[grid] else f"{grid} {', '.join(rates)} requests/s".lstrip()
            for grid, rates in at.items()
        )
        show_warnings([text if at == everywhere else f"At {'; '.join(named)}: {text}"])


def show_sweep(runs: Sequence[Run]) -> None:
    """Plots what the first SLO limits, if a few configurations each ran at several loads. Seeds are averaged."""
    stored = [(slo, latency_key(slo.statistic, slo.metric)) for slo in parse_slos(runs[0].config["slo"])]
    slo, key = next((own for own in stored if own[1] in runs[0].summary), (None, "p99_e2el_ms"))
    curves: dict[str, dict[Any, list[tuple[float, float]]]] = {}
    for summary in (run.summary for run in runs):
        grid = dict(summary["grid"])
        clients = grid.pop("max_concurrency", 0) if summary["request_rate"] is None else 0
        if summary[key] and summary["request_throughput"]:
            loads = curves.setdefault(setting_text(grid), {})
            point = summary["request_throughput"], summary[key]
            loads.setdefault((summary["request_rate"] or math.inf, clients), []).append(point)
    if len(curves) <= len(MARKS) and any(len(loads) > 1 for loads in curves.values()):
        means = {
            name: [(fmean(x for x, _ in loads[load]), fmean(y for _, y in loads[load])) for load in sorted(loads)]
            for name, loads in curves.items()
        }
        show_curves(means, FIGURE_TITLES[key].removesuffix(" (ms)"), slo.limit_ns / NS_PER_MS if slo else None)


def _keys(runs: Sequence[Run], is_grid: bool) -> list[str]:
    summaries = [run.summary for run in runs]
    left_out = {
        "output_throughput": is_grid,
        "mean_ttft_ms": not is_grid,
        "request_goodput": not any(summary["slos"] for summary in summaries),
        "cached_tokens": not (is_grid and any(summary["cached_tokens"] for summary in summaries)),
        "usd_per_million_tokens": not any(
            axis.startswith(_PRICED) for summary in summaries for axis in summary["grid"]
        ),
        "gpu_hours": all(run.config.get("autoscale", "none") == "none" for run in runs),
    }
    return [key for key in _TITLES if not left_out.get(key)]


def _figure(run: Run, key: str) -> str:
    if "repeats" not in run.summary:
        return number(run.summary[key])
    interval = run.summary["repeats"]["means"][key]
    return _mean_text(interval) if interval else "-"


def _tenant_figure(run: Run, own: dict[str, Any], key: str) -> str:
    if "repeats" not in run.summary:
        return number(own[key])
    interval = run.summary["repeats"]["by_tenant"].get(own["tenant"], {}).get("means", {}).get(key)
    return _mean_text(interval) if interval else "-"


def _difference(interval: dict[str, Any] | None) -> str:
    if not interval:
        return "-"
    rounded = {name: value and round(value, 3) for name, value in interval.items()}
    sign = "+" if rounded["mean"] > 0 else ""
    significant = rounded["low"] is not None and (rounded["low"] > 0 or rounded["high"] < 0)
    return f"{sign}{_mean_text(rounded)}{'*' if significant else ''}"


def _mean_text(interval: dict[str, Any]) -> str:
    mean = number(interval["mean"])
    if interval["high"] is None:
        return mean
    half = interval["high"] - interval["mean"]
    return f"{mean} ±{half:,.0f}" if half >= 10 else f"{mean} ±{round(half, 4):.2g}"


def _verdict(group: Sequence[Run], key: str) -> str:
    values = [run.summary[key] for run in group]
    return yes_no(values[0]) if len(set(values)) == 1 else f"{values.count(True)} of {len(values)}"
