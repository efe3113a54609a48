"""A sweep's latency against its throughput, in characters."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from testbed.cli.render.terminal import say
from testbed.results.report.text import number

_COLUMNS, _ROWS = 56, 11
MARKS = "ox+#@%"
Point = tuple[float, float]


def show_curves(curves: Mapping[str, Sequence[Point]], title: str, limit_ms: float | None) -> None:
    """Points are requests/s and milliseconds. There may be as many curves as `MARKS`."""
    heights = [y for points in curves.values() for _, y in points] + ([limit_ms] if limit_ms else [])
    low, right = min(heights), max(x for points in curves.values() for x, _ in points)
    span = max(math.log(max(heights) / low), 0.1)

    def place(x: float, y: float) -> Point:
        return x / right * (_COLUMNS - 1), math.log(y / low) / span * (_ROWS - 1)

    cells = [[" "] * _COLUMNS for _ in range(_ROWS)]
    labels = {row: number(low * math.exp(span * row / (_ROWS - 1))) for row in (0, _ROWS // 2, _ROWS - 1)}
    if limit_ms:
        row = round(place(0, limit_ms)[1])
        cells[row], labels[row] = [*"-" * _COLUMNS, " SLO"], number(limit_ms)
    placed = [[place(*point) for point in points] for points in curves.values()]
    for (x0, y0), (x1, y1) in (pair for points in placed for pair in pairwise(points)):
        dots = math.ceil(max(abs(x1 - x0) / 2, abs(y1 - y0)))
        for share in (dot / dots for dot in range(1, dots)):
            cells[round(y0 + share * (y1 - y0))][round(x0 + share * (x1 - x0))] = "."
    for mark, points in zip(MARKS, placed, strict=False):
        for x, y in points:
            cells[round(y)][round(x)] = mark
    say(f"\n{title} (ms, log scale) against throughput (requests/s)", "bold")
    for row in reversed(range(_ROWS)):
        say(f"{labels.get(row, ''):>9} |{''.join(cells[row])}".rstrip())
    say(f"{'':>9} +{'-' * _COLUMNS}")
    say(f"{'':>11}0{number(right / 2):^{_COLUMNS - 2}}{number(right)}")
    for mark, name in zip(MARKS, filter(None, curves), strict=False):
        say(f"{mark:>11} {name}")
    say()
