"""Two runs side by side."""

import hashlib
from typing import Any

from testbed.config.slo import METRICS
from testbed.results.metrics.sample import STATISTICS, latency_key
from testbed.results.report.text import Sheet, number, percent, setting_text
from testbed.results.run import Run

FIGURE_TITLES = {
    "completed": "Completed",
    "rejected": "Rejected",
    "failed": "Failed",
    "request_throughput": "Throughput (requests/s)",
    "output_throughput": "Output (tokens/s)",
    "request_goodput": "Goodput (requests/s)",
    **{
        latency_key(statistic, metric): f"{statistic} {metric if metric == 'e2e' else metric.upper()} (ms)"
        for metric in METRICS
        for statistic in STATISTICS
    },
    "num_preemptions": "Preemptions",
    "cached_tokens": "Prefix hits (tokens)",
    "gpu_hours": "GPU-hours",
    "usd_per_million_tokens": "$ a million tokens",
}
FIGURES = tuple(FIGURE_TITLES)


def setup_of(run: Run) -> dict[str, Any]:
    """The settings, what they resolved to, and a short digest of the source of each user's policy."""
    sources = sorted(
        {
            hashlib.sha256(policy["source"].encode(errors="replace")).hexdigest()[:8]
            for owner in (run.info, *run.info.get("pools", ()))
            for policy in owner.get("policies", {}).values()
            if policy["source"]
        }
    )
    setup = (
        run.config | run.info["engine"] | {"device": run.info["hardware"]["device"], "policy_source": sources or None}
    )
    # A server at a URL resolves no limits, and would seem to have a slot for an adapter.
    return setup if run.config.get("lora_modules") else setup | {"max_loras": 0}


def compare(a: Run, b: Run) -> dict[str, Any]:
    """The settings that differ, and each figure with its change from A to B as a share of A."""
    ours, theirs = map(setup_of, (a, b))
    settings = {name: [ours[name], theirs[name]] for name in ours if ours[name] != theirs.get(name, ours[name])}
    # These follow from the device and the model.
    settings = {name: values for name, values in settings.items() if name not in ("gpu", "kv_groups")}
    figures = {}
    for key in FIGURES:
        first, second = a.summary.get(key), b.summary.get(key)
        figures[key] = {"a": first, "b": second, "change": second / first - 1 if first and second is not None else None}
    sides = {name: {"run_dir": run.summary["run_dir"], "backend": run.backend} for name, run in (("a", a), ("b", b))}
    return {**sides, "settings": settings, "figures": figures}


def setting_sheet(comparison: dict[str, Any], names: tuple[str, str] = ("A", "B")) -> Sheet:
    return Sheet(["Setting", *names], [[name, *map(setting_text, own)] for name, own in comparison["settings"].items()])


def figure_sheet(comparison: dict[str, Any], names: tuple[str, str] = ("A", "B"), change: str = "B against A") -> Sheet:
    rows = [
        [FIGURE_TITLES[key], number(figure["a"]), number(figure["b"]), percent(figure["change"], signed=True)]
        for key, figure in comparison["figures"].items()
        if figure["a"] or figure["b"]
    ]
    return Sheet(["Figure", *names, change], rows)
