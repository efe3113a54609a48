"""Latency against throughput, and goodput against offered load."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from testbed.config.slo import quantile_of
from testbed.config.units import NS_PER_MS
from testbed.dashboards.curves import Curve, CurvePoint
from testbed.dashboards.figures.plot import (
    GREY,
    RUN_DASHES,
    Panel,
    Plot,
    axis,
    log_axis,
    nth_colour,
    safe_label,
    translucent,
)
from testbed.results.metrics.comparison import FIGURE_TITLES
from testbed.results.report.text import METRIC_TITLES, number
from testbed.results.storage.stored import Estimate

THROUGHPUTS = {"request_throughput": "requests/s", "output_throughput": "output tokens/s"}
_LABEL_COLUMNS = 130
# By whether a run is simulated.
_SHAPES = {True: "circle", False: "square"}
# By whether a point is steady.
_SYMBOL_SUFFIXES = {True: "", False: "-open", None: "-open-dot"}
_STEADY_TEXT = {True: "steady", False: "not steady", None: "not shown to be steady"}


class LabelledCurve(NamedTuple):
    label: str
    curve: Curve
    # The chosen statistic at each of its points.
    latencies: list[Estimate]


class _PlacedPoint(NamedTuple):
    point: CurvePoint
    x: float | None
    y: Estimate


def curves_plot(curves: Sequence[LabelledCurve], statistic: str, metric: str, throughput: str) -> Plot:
    """Plots latency and goodput side by side. Throughput takes the place of goodput if no run has an SLO."""
    limits_ms = _limits_ms(curves, statistic, metric)
    has_slos = any(curve.newest.run.summary["slo_met"] is not None for _, curve, _ in curves)
    rate_key = "request_goodput" if has_slos else "request_throughput"
    latency_title = "end-to-end latency" if metric == "e2e" else METRIC_TITLES[metric]
    latencies_ms = [latency.value for labelled in curves for latency in labelled.latencies]

    plot = Plot(400, columns=2, long_names=True)
    left = plot.panel(
        axis(f"Throughput ({THROUGHPUTS[throughput]})"),
        log_axis(f"{statistic} {latency_title} (ms)", [*limits_ms.values(), *latencies_ms]),
    )
    right = plot.panel(axis("Offered load (requests/s)"), axis(FIGURE_TITLES[rate_key]))
    for index, labelled in enumerate(curves):
        points = labelled.curve.points
        latencies = [
            _PlacedPoint(point, point.figure(throughput).value, latency)
            for point, latency in zip(points, labelled.latencies, strict=True)
        ]
        rates = [_PlacedPoint(point, point.offered_rate, point.figure(rate_key)) for point in points]
        _add_curve(left, labelled, latencies, nth_colour(index), "ms")
        _add_curve(right, labelled, rates, nth_colour(index), "requests/s")
    for name, limit_ms in limits_ms.items():
        left.add_horizontal_line(limit_ms, f"SLO {name}")
    _add_symbol_legend(left, [labelled.curve for labelled in curves])
    return plot


def _limits_ms(curves: Sequence[LabelledCurve], statistic: str, metric: str) -> dict[str, float]:
    """Returns the limit of each SLO on the plotted statistic, by the SLO's name."""
    limits_ms = {}
    for _, curve, _ in curves:
        for name, slo in curve.newest.slos.items():
            if slo.metric == metric and slo.quantile == quantile_of(statistic):
                limits_ms[name] = slo.limit_ns / NS_PER_MS
    return limits_ms


def _add_curve(panel: Panel, labelled: LabelledCurve, placed: Sequence[_PlacedPoint], colour: str, unit: str) -> None:
    curve = labelled.curve
    placed = [place for place in placed if place.x is not None and place.y.value is not None]
    _add_band(panel, placed, colour, curve.newest.curve_id)

    is_simulated = curve.newest.run.backend == "sim"
    shape = _SHAPES[is_simulated]
    capacity_shape = "star" if curve.bounds.fails_at else "triangle-right"
    symbols = []
    sizes = []
    for point, _, _ in placed:
        if point is curve.capacity:
            symbols.append(capacity_shape + _SYMBOL_SUFFIXES[point.steady])
            sizes.append(15)
        else:
            symbols.append(shape + _SYMBOL_SUFFIXES[point.steady])
            sizes.append(8)
    line = {"color": colour, "dash": RUN_DASHES[is_simulated], "width": 2}
    style = {"mode": "lines+markers", "line": line, "legendgroup": curve.newest.curve_id}
    marker = {"color": colour, "size": 8, "line": {"width": 1.5, "color": colour}}
    # The curve's own entry in the legend would show its first point's symbol.
    name = "<br>".join(map(safe_label, textwrap.wrap(labelled.label, _LABEL_COLUMNS)))
    panel.add_legend_entry(name, marker=marker | {"symbol": shape}, **style)
    panel.add(
        x=[x for _, x, _ in placed],
        y=[y.value for _, _, y in placed],
        customdata=[quote(point.entries[0].name) for point, _, _ in placed],
        text=[_hover_text(point, y, unit) for point, _, y in placed],
        hovertemplate="%{text}<extra></extra>",
        marker=marker | {"symbol": symbols, "size": sizes, "opacity": 1},
        meta="curve",
        cliponaxis=False,
        **style,
    )


def _add_band(panel: Panel, placed: Sequence[_PlacedPoint], colour: str, legend_group: str) -> None:
    """Shades the 95% intervals of the points that have both bounds."""
    xs = []
    lows = []
    highs = []
    for _, x, y in placed:
        if y.low is not None and y.high is not None:
            xs.append(x)
            # A lower bound at or under zero has no place on a logarithmic axis.
            lows.append(max(y.low, y.high / 1e6))
            highs.append(y.high)
    if not xs:
        return
    # The band of one point has no area, so only its outline can show it.
    outline_width = 3 if len(xs) == 1 else 0
    panel.add(
        x=xs + xs[::-1],
        y=lows + highs[::-1],
        meta="band",
        mode="lines",
        line={"width": outline_width, "color": translucent(colour, 0.4)},
        fill="toself",
        fillcolor=translucent(colour),
        hoverinfo="skip",
        legendgroup=legend_group,
    )


def _hover_text(point: CurvePoint, y: Estimate, unit: str) -> str:
    value = f"{number(y.value)} {unit}"
    if y.low is not None:
        high = number(y.high) if y.high else "unknown"
        value += f" ({number(y.low)} to {high})"
    lines = [value, f"{point.load}, {_STEADY_TEXT[point.steady]}"]
    lost = sum(summary["rejected"] + summary["failed"] for summary in point.summaries)
    if lost:
        lines.append(f"{lost:,} requests rejected or failed")
    if len(point.entries) > 1:
        lines.append(f"mean of {len(point.entries)} runs")
    return "<br>".join(lines)


def _add_symbol_legend(panel: Panel, curves: Sequence[Curve]) -> None:
    """Explains each special symbol that the curves use."""

    def explain(symbol: str, size: int, text: str) -> None:
        marker = {"symbol": symbol, "color": GREY, "size": size, "line": {"width": 1.5, "color": GREY}}
        panel.add_legend_entry(text, mode="markers", marker=marker)

    if any(curve.capacity and curve.bounds.fails_at for curve in curves):
        explain("star", 13, "Capacity: the fastest point that clearly holds")
    if any(curve.capacity and not curve.bounds.fails_at for curve in curves):
        explain("triangle-right", 13, "Holds at least this far: no faster run clearly fails")
    steady_verdicts = {point.steady for curve in curves for point in curve.points}
    if False in steady_verdicts:
        explain("circle-open", 8, "Not steady: the backlog kept growing")
    if None in steady_verdicts:
        explain("circle-open-dot", 8, "Steadiness unknown: too short, or no constant rate")
