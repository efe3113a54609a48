"""The look of all figures. They are plain dictionaries, since Plotly's own classes are too slow to build."""

import html
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from testbed.json_types import Json
from testbed.results.report.text import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, less those that vanish on white or on black.
BLUE = "#0072B2"
RED = "#D55E00"
GREEN = "#009E73"
PINK = "#CC79A7"
ORANGE = "#E69F00"
SKY = "#56B4E9"
GREY = "#8C8C8C"
COLOURS = (BLUE, RED, GREEN, PINK, ORANGE, SKY, GREY)
DASHES = ("dot", "solid", "8px,3px,2px,3px", "12px,4px")
# By whether a run is simulated.
RUN_DASHES = {True: "6px,4px", False: "solid"}
_LEGEND_LINE_PX = 20
_AXIS = {"gridcolor": "rgba(140,140,140,0.18)", "linecolor": GREY, "zeroline": False, "automargin": True}


def safe_label(text: str, max_length: int = 130) -> str:
    """Makes a label in which Plotly finds no tags. A long one loses its middle, since paths differ at their ends."""
    text = printable(text)
    if len(text) > max_length:
        head = max_length // 3
        tail = max_length - head - 1
        text = f"{text[:head]}…{text[-tail:]}"
    return html.escape(text, quote=False)


def nth_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def translucent(colour: str, opacity: float = 0.16) -> str:
    red, green, blue = bytes.fromhex(colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity})"


def axis(title: str, **changes: Any) -> Json:
    """Makes a linear axis that starts at zero."""
    heading = {"text": title, "standoff": 8, "font": {"size": 13}}
    return _AXIS | {"title": heading, "rangemode": "tozero", "tickformat": ",~r"} | changes


def log_axis(title: str, values: Iterable[float | None]) -> Json:
    """Makes a logarithmic axis that holds all the `values`, with as many round ticks as fit."""
    logs = [math.log10(value) for value in values if value and 0 < value < math.inf] or [0.0]
    low = min(logs)
    high = max(logs)
    margin = max(0.05 * (high - low), 0.06)
    powers = range(math.floor(low) - 1, math.ceil(high) + 1)
    ticks = [step * 10.0**power for power in powers for step in _ticks_in_a_decade(high - low)]
    return axis(title, type="log", range=[low - margin, high + 1.5 * margin], tickvals=ticks)


def category_axis(title: str, names: list[str], **changes: Any) -> Json:
    return axis(title, type="category", categoryorder="array", categoryarray=names, showgrid=False, **changes)


def _ticks_in_a_decade(decades: float) -> tuple[float, ...]:
    if decades > 3.5:
        return (1,)
    if decades > 1:
        return (1, 2, 5)
    return (1, 1.5, 2, 3, 4, 5, 6, 8)


@dataclass
class Panel:
    """One pair of axes of a `Plot`."""

    _plot: "Plot"
    # Plotly numbers the axes of all panels but the first.
    _suffix: str

    def add(self, **trace: Any) -> None:
        """Adds a Plotly trace. One with a `name` is in the legend once, however many panels have it."""
        name = trace.get("name")
        group = trace.get("legendgroup", name)
        is_listed = any(other["showlegend"] and other["legendgroup"] == group for other in self._plot.traces)
        defaults = {
            "type": "scatter",
            "xaxis": f"x{self._suffix}",
            "yaxis": f"y{self._suffix}",
            "showlegend": name is not None and not is_listed,
            "legendgroup": name,
        }
        self._plot.traces.append(defaults | trace)

    def add_legend_entry(self, name: str, **style: Any) -> None:
        self.add(x=[None], y=[None], name=name, **style)

    def add_horizontal_line(self, y: float, label: str) -> None:
        """Draws a line across the panel. Its label is in the legend, where no data can cross it."""
        name = safe_label(label)
        shapes = self._plot.layout["shapes"]
        names = list(dict.fromkeys([*(shape["name"] for shape in shapes), name]))
        line = {"color": GREY, "dash": DASHES[names.index(name) % len(DASHES)], "width": 1.5}
        ends = {"xref": f"x{self._suffix} domain", "x0": 0, "x1": 1, "yref": f"y{self._suffix}", "y0": y, "y1": y}
        shapes.append({"type": "line", "name": name, "line": line, **ends})
        self.add_legend_entry(name, mode="lines", line=line)


class Plot:
    """A figure whose panels fill a grid row by row.

    Its background is clear, so the page's light or dark shows through. A legend of `long_names` is a list below the
    panels, and any other is a line above them.
    """

    def __init__(
        self, height_px: int, columns: int = 1, rows: int = 1, long_names: bool = False, **layout: Any
    ) -> None:
        self.traces: list[Json] = []
        self._panels = 0
        self._long_names = long_names
        self.layout: Json = {
            "height": height_px,
            "grid": {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.08 * columns, "ygap": 0.3},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#222"},
            "margin": {"l": 60, "r": 16, "t": 34, "b": 48},
            "legend": {
                "orientation": "h",
                "x": 0,
                "y": 1,
                "yref": "container",
                "yanchor": "top",
                "traceorder": "normal",
            },
            "hovermode": "closest",
            "hoverlabel": {"namelength": -1},
            "shapes": [],
            **layout,
        }

    def panel(self, x: Json, y: Json) -> Panel:
        """Adds a panel with these axes."""
        self._panels += 1
        suffix = str(self._panels) if self._panels > 1 else ""
        self.layout |= {f"xaxis{suffix}": x, f"yaxis{suffix}": y}
        return Panel(self, suffix)

    def figure(self) -> Json:
        """Returns the figure as Plotly takes it."""
        legend_lines = sum(1 + trace["name"].count("<br>") for trace in self.traces if trace["showlegend"])
        layout: Json = self.layout | {"showlegend": bool(legend_lines)}
        if self._long_names:
            room_px = _LEGEND_LINE_PX * legend_lines + 12
            layout["height"] += room_px
            layout["margin"] = layout["margin"] | {"b": layout["margin"]["b"] + room_px}
            layout["legend"] = layout["legend"] | {
                "orientation": "v",
                "y": 0,
                "yanchor": "bottom",
                "maxheight": room_px,
            }
        return {"data": self.traces, "layout": layout}
