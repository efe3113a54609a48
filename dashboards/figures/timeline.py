"""A few requests from when they were due to their last token, above the steps that served them."""

from typing import NamedTuple

import numpy as np

from testbed.config.units import NS_PER_S
from testbed.dashboards.figures.over_time import Array, peaks
from testbed.dashboards.figures.plot import BLUE, GREY, ORANGE, Panel, Plot, axis, category_axis, log_axis
from testbed.dashboards.run_records import RunRecords
from testbed.json_types import Json
from testbed.results.steps import single_steps, span_duration_ns
from testbed.results.storage.store import read_steps_around
from testbed.results.table import Table

REQUESTS_SHOWN = 24
# Of those, how many were due before the moment asked for.
_EARLIER_REQUESTS = 8
_MAX_BARS = 400


class _StepBars(NamedTuple):
    starts_ns: Array
    widths_ns: Array
    all_tokens: Array
    decode_tokens: Array


def timeline_plot(records: RunRecords, replica: int, at_ns: float) -> Plot:
    """Plots a replica's requests that were due around a moment, and its steps during them."""
    requests = _requests_around(records, replica, at_ns)
    from_ns = int(requests["due_ns"].min())
    to_ns = int(requests["finish_ns"].max()) + 1
    names = [f"#{request_id}" for request_id in requests["id"]]
    plot = Plot(560, barmode="overlay", bargap=0.3)
    # The two panels differ in height, so their axes place them.
    del plot.layout["grid"]
    time_range = {"range": [from_ns / NS_PER_S, to_ns / NS_PER_S], "tickformat": ",~f"}
    upper = plot.panel(
        axis("", showticklabels=False, anchor="y", **time_range),
        category_axis("Request (id)", names, autorange="reversed", domain=[0.3, 1], dtick=1, tickfont={"size": 10}),
    )
    _add_requests(upper, requests, names, records.prefill_title)
    bars = _step_bars(records, replica, from_ns, to_ns)
    lower = plot.panel(axis("Time (s)", matches="x", anchor="y2", **time_range), _token_axis(bars))
    _add_steps(lower, bars)
    return plot


def _requests_around(records: RunRecords, replica: int, at_ns: float) -> Table:
    requests = records.requests
    rows = np.flatnonzero(requests["replica"] == replica)
    if not len(rows):
        # A replica that no request ends on, such as one for prefills, is shown with everyone's requests.
        rows = np.arange(len(requests["id"]))
    rows = rows[np.argsort(requests["due_ns"][rows], kind="stable")]
    first = int(np.searchsorted(requests["due_ns"][rows], at_ns)) - _EARLIER_REQUESTS
    first = max(0, min(first, len(rows) - REQUESTS_SHOWN))
    shown = rows[first : first + REQUESTS_SHOWN]
    return {name: column[shown] for name, column in requests.items()}


def _add_requests(panel: Panel, requests: Table, names: list[str], prefill_title: str) -> None:
    for title, start, end, colour in (
        ("Queueing", "due_ns", "admitted_ns", GREY),
        (prefill_title, "admitted_ns", "first_token_ns", ORANGE),
        ("Decode", "first_token_ns", "finish_ns", BLUE),
    ):
        # A request that was given up on ends in the phase that it was in.
        ends_ns = np.where(np.isnan(requests[end]), requests["finish_ns"], requests[end])
        spans_s = (ends_ns - requests[start]) / NS_PER_S
        panel.add(
            type="bar",
            x=spans_s.tolist(),
            y=names,
            base=np.nan_to_num(requests[start] / NS_PER_S).tolist(),
            text=[f"{1e3 * span_s:,.1f}" for span_s in spans_s],
            name=title,
            meta="requests",
            orientation="h",
            marker={"color": colour},
            hovertemplate="%{y}: %{text} ms",
            textposition="none",
        )


def _token_axis(bars: _StepBars) -> Json:
    max_tokens = bars.all_tokens.max(initial=1)
    ticks = [10**power for power in range(7)] if max_tokens > 30 else [1, 2, 5, 10, 20]
    return log_axis("Step<br>(tokens)", [0.7, max_tokens]) | {"tickvals": ticks, "domain": [0, 0.25], "anchor": "x2"}


def _add_steps(panel: Panel, bars: _StepBars) -> None:
    """Draws each step's decode tokens in front of all its tokens, so what shows above them is prefill."""
    # Outlines would hide narrow bars.
    outline_width = 0.5 if len(bars.starts_ns) < _MAX_BARS / 3 else 0.0
    for name, tokens, drawn, colour, hover in (
        ("Prefill", bars.all_tokens, bars.all_tokens > bars.decode_tokens, ORANGE, "%{y:,} tokens in all"),
        ("Decode", bars.decode_tokens, bars.decode_tokens > 0, BLUE, "%{y:,} tokens"),
    ):
        panel.add(
            type="bar",
            x=(bars.starts_ns[drawn] / NS_PER_S).tolist(),
            y=tokens[drawn].tolist(),
            width=(bars.widths_ns[drawn] / NS_PER_S).tolist(),
            offset=0,
            marker={"color": colour, "line": {"width": outline_width, "color": "#fff"}},
            hovertemplate=hover,
            name=name,
            meta="steps",
        )


def _step_bars(records: RunRecords, replica: int, from_ns: int, to_ns: int) -> _StepBars:
    """Returns a bar for each step, or if they are too many, for the largest in each bin of time."""
    nearby = read_steps_around(records.run, replica, from_ns, to_ns)
    ends_ns = nearby["start_ns"] + span_duration_ns(nearby["steps"], nearby["duration_ns"], nearby["growth_ns"])
    rows = np.flatnonzero((nearby["replica"] == replica) & (nearby["start_ns"] < to_ns) & (ends_ns >= from_ns))
    steps = {name: column[rows] for name, column in nearby.items()}
    steps["all_tokens"] = steps["prefill_tokens"] + steps["decode_tokens"]
    if steps["steps"].sum() <= _MAX_BARS:
        steps = single_steps(steps)
        return _StepBars(steps["start_ns"], steps["duration_ns"], steps["all_tokens"], steps["decode_tokens"])
    spans_ns = steps["start_ns"] - from_ns, ends_ns[rows] - 1 - from_ns
    columns = [steps["all_tokens"], steps["decode_tokens"]]
    (all_tokens,), (decode_tokens,) = peaks(spans_ns, np.zeros_like(rows), columns, to_ns - from_ns, _MAX_BARS)
    width_ns = (to_ns - from_ns) / _MAX_BARS
    starts_ns = from_ns + np.arange(_MAX_BARS) * width_ns
    return _StepBars(starts_ns, np.full(_MAX_BARS, width_ns), all_tokens, decode_tokens)
