"""Latency against throughput, and goodput against offered load."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from testbed.config.slo import quantile_of
from testbed.config.units import NS_PER_MS
from testbed.dashboards.curves import Curve, Point
from testbed.dashboards.figures.plot import GREY, Panel, Plot, axis, colour, faint, log_axis, plain
from testbed.results.report.text import METRIC_TITLES, number
from testbed.results.storage.stored import Estimate

THROUGHPUTS = {"request_throughput": "requests/s", "output_throughput": "output tokens/s"}
_LABEL_COLUMNS = 130
_FILLS = {True: "", False: "-open", None: "-open-dot"}
_STEADINESS = {True: "steady", False: "not steady", None: "not shown to be steady"}


class Line(NamedTuple):
    label: str
    curve: Curve
    # At each of its points.
    latencies: list[Estimate]


def latency_title(statistic: str, metric: str) -> str:
    return f"{statistic} {'end-to-end latency' if metric == 'e2e' else METRIC_TITLES[metric]}"


def curves_plot(lines: Sequence[Line], statistic: str, metric: str, throughput: str) -> Plot:
    """The second panel has throughput in place of goodput if no run has an SLO."""
    slos = {name: slo for line in lines for name, slo in line.curve.first.slos.items()}
    limits = {
        name: s.limit_ns / NS_PER_MS
        for name, s in slos.items()
        if (s.quantile, s.metric) == (quantile_of(statistic), metric)
    }
    judged = any(line.curve.first.run.summary["slo_met"] is not None for line in lines)
    key, title = ("request_goodput", "Goodput") if judged else ("request_throughput", "Throughput")
    plot = Plot(400, columns=2, long_names=True)
    heights = [*limits.values(), *(own.value for line in lines for own in line.latencies)]
    left = plot.panel(
        axis(f"Throughput ({THROUGHPUTS[throughput]})"), log_axis(f"{latency_title(statistic, metric)} (ms)", heights)
    )
    right = plot.panel(axis("Offered load (requests/s)"), axis(f"{title} (requests/s)"))
    for index, line in enumerate(lines):
        points = line.curve.points
        _draw(left, index, line, [point.figure(throughput).value for point in points], line.latencies, "ms")
        _draw(
            right, index, line, [point.offered for point in points], [own.figure(key) for own in points], "requests/s"
        )
    for label, limit_ms in limits.items():
        left.rule(limit_ms, f"SLO {label}")
    _explain_marks(left, [line.curve for line in lines])
    return plot


def _draw(panel: Panel, index: int, line: Line, xs: list[float | None], ys: list[Estimate], unit: str) -> None:
    shade, simulated, group = colour(index), line.curve.first.run.backend == "sim", line.curve.first.curve
    shown = [own for own in zip(line.curve.points, xs, ys, strict=True) if None not in (own[1], own[2].value)]
    # A lower bound at or under zero has no place on a logarithmic axis.
    band = [(x, max(y.low, y.high / 1e6), y.high) for _, x, y in shown if y.low is not None and y.high is not None]
    if band:
        across, lows, highs = map(list, zip(*band, strict=True))
        edge = {"mode": "lines", "line": {"width": 3 * (len(band) == 1), "color": faint(shade, 0.4)}}
        look = {"fill": "toself", "fillcolor": faint(shade), "hoverinfo": "skip", "legendgroup": group, **edge}
        panel.add(x=across + across[::-1], y=lows + highs[::-1], meta="band", **look)
    shape = "circle" if simulated else "square"
    top = "star" if line.curve.bounds.fails_at else "triangle-right"
    symbols = [(top if point is line.curve.capacity else shape) + _FILLS[point.steady] for point, _, _ in shown]
    stroke = {"color": shade, "dash": "6px,4px" if simulated else "solid", "width": 2}
    look = {"mode": "lines+markers", "line": stroke, "legendgroup": group}
    marker = {"color": shade, "size": 8, "line": {"width": 1.5, "color": shade}}
    # The legend would show the first point's mark.
    panel.key(
        "<br>".join(map(plain, textwrap.wrap(line.label, _LABEL_COLUMNS))), marker=marker | {"symbol": shape}, **look
    )
    panel.add(
        x=[x for _, x, _ in shown],
        y=[y.value for _, _, y in shown],
        customdata=[quote(point.entries[0].name) for point, _, _ in shown],
        text=[_described(point, y, unit) for point, _, y in shown],
        hovertemplate="%{text}<extra></extra>",
        marker=marker | {"symbol": symbols, "size": [15 if top in own else 8 for own in symbols], "opacity": 1},
        meta="curve",
        cliponaxis=False,
        **look,
    )


def _described(point: Point, y: Estimate, unit: str) -> str:
    bounds = f" ({number(y.low)} to {number(y.high) if y.high else 'unknown'})" * (y.low is not None)
    lines = [f"{number(y.value)} {unit}{bounds}", f"{point.load}, {_STEADINESS[point.steady]}"]
    if lost := sum(own["rejected"] + own["failed"] for own in point.summaries):
        lines.append(f"{lost:,} requests rejected or failed")
    return "<br>".join(lines + [f"mean of {len(point.entries)} runs"] * (len(point.entries) > 1))


def _explain_marks(panel: Panel, curves: Sequence[Curve]) -> None:
    verdicts = {point.steady for curve in curves for point in curve.points}
    bounded = {bool(curve.bounds.fails_at) for curve in curves if curve.capacity}
    marks = {
        "Capacity: the fastest point that clearly holds": "star" * (True in bounded),
        "Holds at least this far: no faster run clearly fails": "triangle-right" * (False in bounded),
        "Not steady: the backlog kept growing": "circle-open" * (False in verdicts),
        "Steadiness unknown: too short, or no constant rate": "circle-open-dot" * (None in verdicts),
    }
    for name, symbol in marks.items():
        if symbol:
            marker = {"symbol": symbol, "color": GREY, "size": 8 if "circle" in symbol else 13}
            panel.key(name, mode="markers", marker=marker | {"line": {"width": 1.5, "color": GREY}})
