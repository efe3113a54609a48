"""Means and paired differences over runs on consecutive seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from testbed.results.comparison import FIGURES

CONFIDENCE = 0.95
Summary = Mapping[str, Any]


def over_repeats(summaries: Sequence[Summary], baseline: Sequence[Summary] | None) -> dict[str, Any]:
    """`baseline` holds the runs of another configuration on the same seeds, in the same order."""
    result: dict[str, Any] = {
        "count": len(summaries),
        "confidence": CONFIDENCE,
        "means": {key: _interval([summary.get(key) for summary in summaries]) for key in FIGURES},
        "baseline": None,
        "differences": None,
    }
    if baseline:
        result["baseline"] = baseline[0]["grid"]
        result["differences"] = {
            key: _interval(
                [_minus(ours.get(key), theirs.get(key)) for ours, theirs in zip(summaries, baseline, strict=True)]
            )
            for key in FIGURES
        }
    return result


def _minus(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or theirs is None else ours - theirs


def _interval(values: Sequence[float | None]) -> dict[str, float] | None:
    """Student's t interval of the mean. It is None if any run lacks the figure."""
    from scipy.special import stdtrit

    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    mean = statistics.fmean(known)
    half = float(stdtrit(len(known) - 1, (1 + CONFIDENCE) / 2)) * statistics.stdev(known) / math.sqrt(len(known))
    return {"mean": mean, "low": mean - half, "high": mean + half}
