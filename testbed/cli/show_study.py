"""Prints several runs: a sweep of rates, a grid, or repeats."""

from collections.abc import Sequence
from typing import Any

from testbed.cli.terminal import number, say, setting_text, show_table, show_warnings, yes_no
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


def rate_text(run: Run) -> str:
    """A trace's own rate, or the one asked for."""
    rate = run.summary["request_rate"]
    return "inf" if rate is None else number(rate)


def place_of(run: Run) -> str:
    label = [f"{key}={setting_text(value)}" for key, value in run.summary["grid"].items()]
    return " ".join([*label, f"{rate_text(run)} requests/s"])


def show_study(runs: Sequence[Run]) -> None:
    """The repeats of one configuration at one rate follow each other, and make one row."""
    count = next((run.summary["repeats"]["count"] for run in runs if "repeats" in run.summary), 1)
    groups = [runs[first : first + count] for first in range(0, len(runs), count)]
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
        say(f"\nMeans of {count} seeds, with 95% intervals", "bold")
    show_table([*headers, *verdicts], rows, len(axes) + 1)
    if paired := [group[-1] for group in groups if count > 1 and group[-1].summary["repeats"]["differences"]]:
        baseline = " ".join(f"{key}={setting_text(value)}" for key, value in runs[0].summary["grid"].items())
        say(f"Paired differences from {baseline}. A * marks an interval that leaves out zero.", "bold")
        rows = [
            [*place(run), *(_difference(run.summary["repeats"]["differences"][key]) for key in keys)] for run in paired
        ]
        show_table(headers, rows, len(axes) + 1)
    if len(runs[0].summary["by_tenant"]) > 1:
        keys = [key for key in keys if key in runs[0].summary["by_tenant"][0]]
        rows = [
            [*place(group[-1]), own["tenant"], *(_tenant_figure(group[-1], own, key) for key in keys)]
            for group in groups
            for own in group[-1].summary["by_tenant"]
        ]
        show_table([*headers[: len(axes) + 1], "Tenant", *map(_TITLES.__getitem__, keys)], rows, len(axes) + 2)
    places: dict[str, dict[str, None]] = {}
    for group in groups:
        for warning in (warning for run in group for warning in run.summary["warnings"]):
            places.setdefault(warning, {})[place_of(group[-1])] = None
    show_warnings(text if len(at) == len(groups) else f"At {'; '.join(at)}: {text}" for text, at in places.items())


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
    return f"{number(interval['mean'])} {_half(interval)}" if interval else "-"


def _tenant_figure(run: Run, own: dict[str, Any], key: str) -> str:
    if "repeats" not in run.summary:
        return number(own[key])
    interval = run.summary["repeats"]["by_tenant"].get(own["tenant"], {}).get("means", {}).get(key)
    return f"{number(interval['mean'])} {_half(interval)}" if interval else "-"


def _difference(interval: dict[str, Any] | None) -> str:
    if not interval:
        return "-"
    interval = {name: round(value, 3) for name, value in interval.items()}
    clear = interval["low"] > 0 or interval["high"] < 0
    return f"{'+' * (interval['mean'] > 0)}{number(interval['mean'])} {_half(interval)}{'*' * clear}"


def _half(interval: dict[str, Any]) -> str:
    half = interval["high"] - interval["mean"]
    return f"±{half:,.0f}" if half >= 10 else f"±{round(half, 4):.2g}"


def _verdict(group: Sequence[Run], key: str) -> str:
    values = [run.summary[key] for run in group]
    return yes_no(values[0]) if len(set(values)) == 1 else f"{values.count(True)} of {len(values)}"
