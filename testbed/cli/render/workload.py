"""Prints what a load is like."""

from typing import Any

from testbed.cli.render.terminal import say, show_facts, show_table, show_warnings
from testbed.results.report.text import number, percent

_STATISTICS = ("mean", "median", "p90", "p99", "max")
_MAX_TENANTS = 10


def show_workload(figures: dict[str, Any]) -> None:
    conversations = f" in {figures['conversations']:,} conversations" if figures["conversations"] else ""
    say(f"{figures['format']}: {figures['requests']:,} requests{conversations}", "bold")
    rows = [
        [f"{name.title()} tokens", *(number(figures[f"{s}_{name}_tokens"]) for s in _STATISTICS)]
        for name in ("input", "output")
    ]
    show_table(["", *_STATISTICS], rows)
    facts = {"Rate": "all at once"}
    if figures["request_rate"]:
        peaks = (
            f", {number(rate)} in the busiest {name}"
            for name in ("minute", "second")
            if (rate := figures[f"peak_{name}_rate"])
        )
        facts["Rate"] = (
            f"{number(figures['request_rate'])} requests/s over {number(figures['duration'])} s{''.join(peaks)}"
        )
        shape = figures["burstiness"]
        facts["Burstiness"] = f"{number(shape)} (1 is Poisson, and less is burstier)" if shape else "evenly spaced"
    facts["Reusable"] = f"{percent(figures['reusable_prefix_share'])} of input tokens, with one unbounded prefix cache"
    if tenants := sorted(figures["tenants"].items(), key=lambda item: -item[1]):
        shares = [f"{name} {percent(count / figures['requests'])}" for name, count in tenants[:_MAX_TENANTS]]
        facts["Tenants"] = ", ".join(shares) + f", and {len(tenants) - _MAX_TENANTS:,} more" * (
            len(tenants) > _MAX_TENANTS
        )
    show_facts(facts)
    show_warnings(figures["warnings"])
