"""Plots a sweep's latency against its throughput, in characters."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from testbed.cli.render.terminal import say
from testbed.config.slo import parse_slos
from testbed.config.units import NS_PER_MS
from testbed.results.metrics.comparison import FIGURE_TITLES
from testbed.results.metrics.sample import latency_key
from testbed.results.report.text import number, setting_text
from testbed.results.run import Run
from testbed.results.run_summary import figure_of

_COLUMNS = 56
_ROWS = 11
# One for each curve.
_MARKS = "ox+#@%"


class _Point(NamedTuple):
    # In requests/s.
    throughput: float
    latency_ms: float


class _Position(NamedTuple):
    """A place in the grid of characters, not yet rounded. Row 0 is at the bottom."""

    column: float
    row: float


def show_sweep_plot(runs: Sequence[Run]) -> None:
    """Plots the latency that the first SLO limits, if a few configurations each ran at several loads."""
    key, limit_ms = _plotted_latency(runs[0])
    curves = _curves(runs, key)
    if len(curves) <= len(_MARKS) and any(len(points) > 1 for points in curves.values()):
        _show_curves(curves, FIGURE_TITLES[key].removesuffix(" (ms)"), limit_ms)


def _plotted_latency(run: Run) -> tuple[str, float | None]:
    """Returns the key and the limit of the first SLO whose statistic is in the summary, or else the p99 of e2e."""
    for slo in parse_slos(run.config["slo"]):
        key = latency_key(slo.statistic, slo.metric)
        if key in run.summary:
            return key, slo.limit_ns / NS_PER_MS
    return "p99_e2el_ms", None


def _curves(runs: Sequence[Run], key: str) -> dict[str, list[_Point]]:
    """Returns each configuration's points in order of load. Seeds are averaged."""
    by_load: dict[str, dict[tuple[float, int], list[_Point]]] = {}
    for run in runs:
        summary = run.summary
        grid = dict(summary["grid"])
        # In a closed loop the number of clients is the load, not a part of the configuration.
        clients = grid.pop("max_concurrency", 0) if summary["request_rate"] is None else 0
        load = (summary["request_rate"] or math.inf, clients)
        throughput = summary["request_throughput"]
        latency_ms = figure_of(summary, key)
        if throughput and latency_ms:
            by_load.setdefault(setting_text(grid), {}).setdefault(load, []).append(_Point(throughput, latency_ms))
    return {name: [_mean(points[load]) for load in sorted(points)] for name, points in by_load.items()}


def _mean(points: Sequence[_Point]) -> _Point:
    return _Point(fmean(point.throughput for point in points), fmean(point.latency_ms for point in points))


def _show_curves(curves: Mapping[str, Sequence[_Point]], title: str, limit_ms: float | None) -> None:
    all_points = [point for points in curves.values() for point in points]
    latencies_ms = [point.latency_ms for point in all_points]
    if limit_ms:
        latencies_ms.append(limit_ms)
    min_ms = min(latencies_ms)
    log_range = max(math.log(max(latencies_ms) / min_ms), 0.1)
    max_throughput = max(point.throughput for point in all_points)

    def position(point: _Point) -> _Position:
        column = point.throughput / max_throughput * (_COLUMNS - 1)
        return _Position(column, math.log(point.latency_ms / min_ms) / log_range * (_ROWS - 1))

    cells = [[" "] * _COLUMNS for _ in range(_ROWS)]
    labels = {row: number(min_ms * math.exp(log_range * row / (_ROWS - 1))) for row in (0, _ROWS // 2, _ROWS - 1)}
    if limit_ms:
        row = round(position(_Point(0, limit_ms)).row)
        cells[row] = ["-"] * _COLUMNS + [" SLO"]
        labels[row] = number(limit_ms)
    _draw(cells, [list(map(position, points)) for points in curves.values()])

    say(f"\n{title} (ms, log scale) against throughput (requests/s)", "bold")
    for row in reversed(range(_ROWS)):
        say(f"{labels.get(row, ''):>9} |{''.join(cells[row])}".rstrip())
    say(f"{'':>9} +{'-' * _COLUMNS}")
    say(f"{'':>11}0{number(max_throughput / 2):^{_COLUMNS - 2}}{number(max_throughput)}")
    for mark, name in zip(_MARKS, filter(None, curves), strict=False):
        say(f"{mark:>11} {name}")
    say()


def _draw(cells: list[list[str]], curves: Sequence[Sequence[_Position]]) -> None:
    """Draws the dotted lines first, so that none of them covers a mark."""
    for positions in curves:
        for start, end in pairwise(positions):
            _draw_dots(cells, start, end)
    for mark, positions in zip(_MARKS, curves, strict=False):
        for column, row in positions:
            cells[round(row)][round(column)] = mark


def _draw_dots(cells: list[list[str]], start: _Position, end: _Position) -> None:
    across = end.column - start.column
    up = end.row - start.row
    # A character is about twice as tall as it is wide.
    dots = math.ceil(max(abs(across) / 2, abs(up)))
    for dot in range(1, dots):
        share = dot / dots
        cells[round(start.row + share * up)][round(start.column + share * across)] = "."
