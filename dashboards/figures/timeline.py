"""A few requests from when they were due to their last token, above the steps that served them."""

import numpy as np

from testbed.config.units import NS_PER_S
from testbed.dashboards.figures.over_time import peaks
from testbed.dashboards.figures.plot import BLUE, GREY, ORANGE, Plot, axis, category_axis, log_axis
from testbed.dashboards.records import RunRecords
from testbed.results.steps import single_steps, stretch_ns
from testbed.results.storage.store import read_steps_around

REQUESTS_SHOWN = 24
# Of those, how many were due before the moment asked for.
_LEAD = 8
_MAX_BARS = 400
_PHASES = {
    "Queueing": ("due_ns", "admitted_ns", GREY),
    "Prefill": ("admitted_ns", "first_token_ns", ORANGE),
    "Decode": ("first_token_ns", "finish_ns", BLUE),
}


def timeline_plot(records: RunRecords, replica: int, at_ns: float) -> Plot:
    """A replica that no request ends on, such as one for prefills, is shown with everyone's requests."""
    requests = records.requests
    rows = np.flatnonzero(own if (own := requests["replica"] == replica).any() else ~own)
    rows = rows[np.argsort(requests["due_ns"][rows], kind="stable")]
    first = min(int(np.searchsorted(requests["due_ns"][rows], at_ns)) - _LEAD, len(rows) - REQUESTS_SHOWN)
    shown = {name: column[rows[max(0, first) :][:REQUESTS_SHOWN]] for name, column in requests.items()}
    from_ns, to_ns = int(shown["due_ns"].min()), int(shown["finish_ns"].max()) + 1
    names = [f"#{number}" for number in shown["id"]]
    plot = Plot(560, barmode="overlay", bargap=0.3)
    del plot.layout["grid"]
    span = {"range": [from_ns / NS_PER_S, to_ns / NS_PER_S], "tickformat": ",~f"}
    upper = plot.panel(
        axis("", showticklabels=False, anchor="y", **span),
        category_axis("Request (id)", names, autorange="reversed", domain=[0.3, 1], dtick=1, tickfont={"size": 10}),
    )
    for name, (start, end, shade) in _PHASES.items():
        title = records.prefill_title if name == "Prefill" else name
        # A request that was given up on ends in the phase that it was in.
        spans_s = (np.where(np.isnan(shown[end]), shown["finish_ns"], shown[end]) - shown[start]) / NS_PER_S
        look = {
            "orientation": "h",
            "marker": {"color": shade},
            "hovertemplate": "%{y}: %{text} ms",
            "textposition": "none",
        }
        base, text = np.nan_to_num(shown[start] / NS_PER_S).tolist(), [f"{1e3 * own:,.1f}" for own in spans_s]
        upper.add(type="bar", x=spans_s.tolist(), y=names, base=base, text=text, name=title, meta="requests", **look)

    starts_ns, widths_ns, tokens, decodes = _bars(records, replica, from_ns, to_ns)
    heights = log_axis("Step<br>(tokens)", [0.7, tokens.max(initial=1)])
    heights |= {
        "tickvals": [10**power for power in range(7)] if tokens.max(initial=1) > 30 else [1, 2, 5, 10, 20],
        "domain": [0, 0.25],
        "anchor": "x2",
    }
    lower = plot.panel(axis("Time (s)", matches="x", anchor="y2", **span), heights)
    for name, values, drawn in (("Prefill", tokens, tokens > decodes), ("Decode", decodes, decodes > 0)):
        lower.add(
            type="bar",
            x=(starts_ns[drawn] / NS_PER_S).tolist(),
            y=values[drawn].tolist(),
            width=(widths_ns[drawn] / NS_PER_S).tolist(),
            offset=0,
            marker={
                "color": _PHASES[name][2],
                "line": {"width": 0.5 * (len(tokens) < _MAX_BARS / 3), "color": "#fff"},
            },
            hovertemplate="%{y:,} tokens" + " in all" * (name == "Prefill"),
            name=name,
            meta="steps",
        )
    return plot


def _bars(records: RunRecords, replica: int, from_ns: int, to_ns: int) -> tuple[np.ndarray, ...]:
    """Starts, widths, all tokens and decodes: of each step, or if they are too many, of the largest in each bin."""
    steps = read_steps_around(records.run, replica, from_ns, to_ns)
    ends_ns = steps["start_ns"] + stretch_ns(steps["steps"], steps["duration_ns"], steps["growth_ns"])
    rows = np.flatnonzero((steps["replica"] == replica) & (steps["start_ns"] < to_ns) & (ends_ns >= from_ns))
    own = {name: column[rows] for name, column in steps.items()}
    if own["steps"].sum() <= _MAX_BARS:
        own = single_steps(own)
        return own["start_ns"], own["duration_ns"], own["prefill_tokens"] + own["decode_tokens"], own["decode_tokens"]
    columns = [own["prefill_tokens"] + own["decode_tokens"], own["decode_tokens"]]
    spans_ns = own["start_ns"] - from_ns, ends_ns[rows] - 1 - from_ns
    tokens, decodes = peaks(spans_ns, np.zeros_like(rows), columns, to_ns - from_ns, _MAX_BARS)
    width_ns = (to_ns - from_ns) / _MAX_BARS
    return from_ns + np.arange(_MAX_BARS) * width_ns, np.full(_MAX_BARS, width_ns), tokens[0], decodes[0]
