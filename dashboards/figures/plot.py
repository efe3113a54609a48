"""The look of all figures. They are plain dictionaries, which Plotly's own classes are too slow to build."""

import html
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from testbed.results.report.text import printable

Json = dict[str, Any]
# Okabe and Ito's colours, which colour-blind readers can tell apart, less those that vanish on white or on black.
BLUE, RED, GREEN, PINK, ORANGE, SKY, GREY = COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#8C8C8C",
)
DASHES = ("dot", "solid", "8px,3px,2px,3px", "12px,4px")
_LINE_PX = 20
_AXIS = {"gridcolor": "rgba(140,140,140,0.18)", "linecolor": GREY, "zeroline": False, "automargin": True}


def plain(text: str, longest: int = 130) -> str:
    """Makes a label in which Plotly finds no tags. A long one loses its middle, since paths differ at their ends."""
    text = printable(text)
    if len(text) > longest:
        head = longest // 3
        text = f"{text[:head]}…{text[head + 1 - longest :]}"
    return html.escape(text, quote=False)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def faint(shade: str, opacity: float = 0.16) -> str:
    return f"rgba({int(shade[1:3], 16)},{int(shade[3:5], 16)},{int(shade[5:], 16)},{opacity})"


def axis(title: str, **changes: Any) -> Json:
    heading = {"text": title, "standoff": 8, "font": {"size": 13}}
    return _AXIS | {"title": heading, "rangemode": "tozero", "tickformat": ",~r"} | changes


def log_axis(title: str, values: Iterable[float | None]) -> Json:
    """It holds all the `values`, and has round ticks, as many as fit."""
    logs = [math.log10(value) for value in values if value and 0 < value < math.inf] or [0.0]
    low, high = min(logs), max(logs)
    margin = max(0.05 * (high - low), 0.06)
    steps = (1,) if high - low > 3.5 else (1, 2, 5) if high - low > 1 else (1, 1.5, 2, 3, 4, 5, 6, 8)
    ticks = [step * 10.0**power for power in range(math.floor(low) - 1, math.ceil(high) + 1) for step in steps]
    return axis(title, type="log", range=[low - margin, high + 1.5 * margin], tickvals=ticks)


def category_axis(title: str, names: list[str], **changes: Any) -> Json:
    return axis(title, type="category", categoryorder="array", categoryarray=names, showgrid=False, **changes)


@dataclass
class Panel:
    _plot: "Plot"
    _suffix: str

    def add(self, **trace: Any) -> None:
        """A trace with a `name` is in the legend once, however many panels have it."""
        named, group = trace.get("name"), trace.get("legendgroup", trace.get("name"))
        first = named is not None and not any(
            own["showlegend"] and own["legendgroup"] == group for own in self._plot.traces
        )
        placed = {"type": "scatter", "xaxis": f"x{self._suffix}", "yaxis": f"y{self._suffix}"}
        self._plot.traces.append(placed | {"showlegend": first, "legendgroup": named} | trace)

    def key(self, name: str, **look: Any) -> None:
        """An entry in the legend alone."""
        self.add(x=[None], y=[None], name=name, **look)

    def rule(self, y: float, label: str) -> None:
        """Its label is in the legend, where no data can cross it."""
        ends = {"xref": f"x{self._suffix} domain", "x0": 0, "x1": 1, "yref": f"y{self._suffix}", "y0": y, "y1": y}
        labels = list(dict.fromkeys([*(shape["name"] for shape in self._plot.layout["shapes"]), plain(label)]))
        line = {"color": GREY, "dash": DASHES[labels.index(plain(label)) % len(DASHES)], "width": 1.5}
        self._plot.layout["shapes"].append({"type": "line", "name": plain(label), "line": line, **ends})
        self.key(plain(label), mode="lines", line=line)


class Plot:
    """Panels fill a grid row by row. The background is clear, so the page's light or dark shows through."""

    def __init__(
        self, height_px: int, columns: int = 1, rows: int = 1, long_names: bool = False, **layout: Any
    ) -> None:
        """A legend of `long_names` is a list below the panels, and any other is a line above them."""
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
        self._panels += 1
        suffix = str(self._panels) if self._panels > 1 else ""
        self.layout |= {f"xaxis{suffix}": x, f"yaxis{suffix}": y}
        return Panel(self, suffix)

    def figure(self) -> Json:
        entries = sum(1 + trace["name"].count("<br>") for trace in self.traces if trace["showlegend"])
        layout: Json = self.layout | {"showlegend": bool(entries)}
        if self._long_names:
            room_px = _LINE_PX * entries + 12
            layout["height"] += room_px
            layout["margin"] = layout["margin"] | {"b": layout["margin"]["b"] + room_px}
            layout["legend"] = layout["legend"] | {
                "orientation": "v",
                "y": 0,
                "yanchor": "bottom",
                "maxheight": room_px,
            }
        return {"data": self.traces, "layout": layout}
