"""Means and paired differences over runs on consecutive seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from testbed.results.metrics.comparison import FIGURES
from testbed.results.metrics.intervals import mean_with_bounds

CONFIDENCE = 0.95
Summary = Mapping[str, Any]


def over_repeats(summaries: Sequence[Summary], baseline: Sequence[Summary] | None) -> dict[str, Any]:
    """`baseline` holds the runs of another configuration on the same seeds, in the same order."""
    tenants = [own["tenant"] for own in summaries[0]["by_tenant"]]
    return {
        "count": len(summaries),
        "confidence": CONFIDENCE,
        "baseline": baseline[0]["grid"] if baseline else None,
        **_figures(summaries, baseline),
        "by_tenant": {name: _figures(_of(name, summaries), baseline and _of(name, baseline)) for name in tenants},
    }


def _of(tenant: str, summaries: Sequence[Summary]) -> list[Summary]:
    return [next((own for own in summary["by_tenant"] if own["tenant"] == tenant), {}) for summary in summaries]


def _figures(summaries: Sequence[Summary], baseline: Sequence[Summary] | None) -> dict[str, Any]:
    keys = [key for key in FIGURES if key in summaries[0]]
    pairs = list(zip(summaries, baseline or (), strict=False))
    differences = (
        {key: _interval([_minus(a.get(key), b.get(key)) for a, b in pairs]) for key in keys} if pairs else None
    )
    return {
        "means": {key: _interval([each.get(key) for each in summaries]) for key in keys},
        "differences": differences,
    }


def _minus(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or theirs is None else ours - theirs


def _interval(values: Sequence[float | None]) -> dict[str, float | None] | None:
    """The mean, with Student's t bounds if the values vary. It is None if any run lacks the figure."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    return dict(zip(("mean", "low", "high"), mean_with_bounds(known), strict=True))
