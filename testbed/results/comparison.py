"""Two runs side by side."""

import hashlib
from typing import Any

from testbed.config.slo import METRICS
from testbed.results.run import Run
from testbed.results.sample import STATISTICS, latency_key

FIGURES = (
    *("completed", "rejected", "failed", "request_throughput", "output_throughput", "request_goodput"),
    *(latency_key(statistic, metric) for metric in METRICS for statistic in STATISTICS),
    *("num_preemptions", "cached_tokens", "gpu_hours", "usd_per_million_tokens"),
)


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
    return (
        run.config | run.info["engine"] | {"device": run.info["hardware"]["device"], "policy_source": sources or None}
    )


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
