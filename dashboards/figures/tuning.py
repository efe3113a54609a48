"""A search's trials, and a plan's fleets."""

import math
from collections.abc import Iterable
from itertools import accumulate

from testbed.dashboards.figures.plot import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Json,
    Panel,
    Plot,
    axis,
    category_axis,
    faint,
    plain,
)
from testbed.results.report.text import number, percent, setting_text
from testbed.studies.tuning.report import setting_title

_PANELS_A_ROW = 3
# By a trial's state: what it is called, and its mark.
_STATES: dict[str, tuple[str, Json]] = {
    "complete": ("Capacity found", {"symbol": "circle", "color": BLUE, "size": 9}),
    "pruned": ("Pruned: estimated from one run", {"symbol": "circle-open", "color": GREY, "size": 7}),
    "infeasible": ("Meets the SLOs at no rate", {"symbol": "x", "color": RED, "size": 9}),
    "failed": ("Failed", {"symbol": "triangle-down", "color": RED, "size": 9}),
}
_ADVISED = {"symbol": "star", "color": ORANGE, "size": 17}
_OBJECTIVES = {"cost": "Cost ($ a million tokens)"}


def _score(study: Json, trial: Json) -> float:
    """With a given rate the search is for headroom over it, and otherwise for goodput on each GPU."""
    if trial["request_rate"] is None or study["given_rate"]:
        return float(trial["request_rate"] or 0)
    return float(
        (trial["request_rate"] if trial["request_goodput"] is None else trial["request_goodput"]) / trial["gpus"]
    )


def _score_title(study: Json) -> str:
    return "Capacity (requests/s)" if study["given_rate"] else "Goodput (requests/s a GPU)"


def _value(trial: Json, name: str) -> str:
    return plain(setting_text(trial["config"].get(name)), 24)


def _values(trials: Iterable[Json], name: str) -> list[str]:
    def order(trial: Json) -> tuple[float, str]:
        value = trial["config"].get(name)
        return value if isinstance(value, int | float) else math.inf, str(value)

    return list(dict.fromkeys(_value(trial, name) for trial in sorted(trials, key=order)))


def _setting_axis(study: Json, name: str) -> Json:
    unit = " (tokens)" if "token" in name else " (requests)" if name == "max_num_seqs" else ""
    return category_axis(
        plain(setting_title(name).lstrip("-"), 40) + unit, _values(study["trials"], name), tickangle=-60
    )


def _hover(trial: Json) -> str:
    return "<br>".join(plain(f"{name}={setting_text(value)}") for name, value in trial["config"].items())


def _add_trials(panel: Panel, study: Json, xs: list[object]) -> None:
    placed = list(zip(xs, study["trials"], strict=True))
    groups = [
        (name, mark, [own for own in placed if own[1]["state"] == state]) for state, (name, mark) in _STATES.items()
    ]
    groups.append(("Advised", _ADVISED, [own for own in placed if own[1]["config"] == study.get("values")]))
    for name, marker, group in groups:
        if group:
            panel.add(
                x=[x for x, _ in group],
                y=[_score(study, trial) for _, trial in group],
                text=[_hover(trial) for _, trial in group],
                hovertemplate="%{y:,.3~r}<br>%{text}<extra></extra>",
                mode="markers",
                marker=marker,
                name=name,
                cliponaxis=False,
            )
    if study["given_rate"]:
        panel.rule(study["given_rate"], "Rate asked for")


def history_plot(study: Json) -> Plot:
    trials, plot = study["trials"], Plot(300)
    numbers = list(range(1, len(trials) + 1))
    panel = plot.panel(axis("Trial (number)", tickformat="d"), axis(_score_title(study)))
    best = accumulate((_score(study, trial) * (trial["state"] == "complete") for trial in trials), max)
    line = {"color": BLUE, "shape": "hv", "width": 1.5}
    panel.add(x=numbers, y=list(best), mode="lines", line=line, name="Best so far", hoverinfo="skip")
    _add_trials(panel, study, list(numbers))
    return plot


def landscape_plot(study: Json) -> Plot:
    """A panel for each setting. The shade reaches up to the best capacity that was found at each of its values."""
    names = study["searched"]
    rows = -(-len(names) // _PANELS_A_ROW)
    plot = Plot(60 + 290 * rows, min(len(names), _PANELS_A_ROW), rows)
    for name in names:
        panel = plot.panel(_setting_axis(study, name), axis(_score_title(study)))
        reached: dict[str, list[float]] = {value: [] for value in _values(study["trials"], name)}
        for trial in study["trials"]:
            if trial["state"] in ("complete", "infeasible"):
                reached[_value(trial, name)].append(_score(study, trial))
        tops = {value: max(scores) for value, scores in reached.items() if scores}
        look = {"fill": "tozeroy", "fillcolor": faint(GREEN), "line": {"color": GREEN, "width": 1}, "hoverinfo": "skip"}
        panel.add(x=list(tops), y=list(tops.values()), mode="lines", name="Feasible region", **look)
        _add_trials(panel, study, [_value(trial, name) for trial in study["trials"]])
    return plot


def importance_plot(importance: dict[str, float]) -> Plot:
    names = [plain(setting_title(name), 40) for name in importance]
    plot = Plot(max(160, 100 + 40 * len(names)), bargap=0.45)
    panel = plot.panel(axis("Lost at its default (%)"), category_axis("", names, autorange="reversed"))
    text = [str(percent(share)) for share in importance.values()]
    look = {"orientation": "h", "marker": {"color": BLUE}, "hovertemplate": "%{text}<extra></extra>"}
    panel.add(type="bar", x=[100 * own for own in importance.values()], y=names, text=text, textposition="none", **look)
    return plot


def pareto_plot(study: Json) -> Plot:
    """The first objective against each of the others."""
    first, *others = study["objectives"]
    titles = _OBJECTIVES | {"goodput": _score_title(study)}
    plot = Plot(340, len(others))
    for other in others:
        panel = plot.panel(*(axis(titles.get(name, plain(f"{name} (ms)"))) for name in (other, first)))
        front = sorted(study["pareto"], key=lambda trial: trial["objectives"][other])
        rest = [trial for trial in study["trials"] if trial["objectives"] and trial not in front]
        joined = "lines+markers" if len(others) == 1 else "markers"
        for name, trials, mode, state in (
            ("Other trials", rest, "markers", "pruned"),
            ("Pareto front", front, joined, "complete"),
        ):
            panel.add(
                x=[trial["objectives"][other] for trial in trials],
                y=[trial["objectives"][first] for trial in trials],
                text=list(map(_hover, trials)),
                hovertemplate="%{x:,.3~r}, %{y:,.3~r}<br>%{text}<extra></extra>",
                mode=mode,
                marker=_STATES[state][1],
                name=name,
            )
    return plot


def fleets_plot(fleets: list[Json]) -> Plot:
    """By GPUs, if there are no prices."""
    key, title = ("gpus", "GPUs (count)") if fleets[0]["usd_per_hour"] is None else ("usd_per_hour", "Cost ($ an hour)")
    names = [plain(_fleet_name(rank, fleet)) for rank, fleet in enumerate(fleets, 1)]
    plot = Plot(110 + 32 * len(names), bargap=0.35, barmode="overlay")
    panel = plot.panel(axis(title), category_axis("", names, autorange="reversed"))
    for name, confirmed, shade in (("Confirmed", True, BLUE), ("Sized on short runs only", False, GREY)):
        if own := [
            (label, fleet) for label, fleet in zip(names, fleets, strict=True) if fleet["confirmed"] == confirmed
        ]:
            xs, text = [fleet[key] for _, fleet in own], [str(number(fleet[key])) for _, fleet in own]
            look = {"orientation": "h", "marker": {"color": shade}, "textposition": "outside", "hoverinfo": "skip"}
            panel.add(type="bar", x=xs, y=[label for label, _ in own], text=text, name=name, cliponaxis=False, **look)
    return plot


def _fleet_name(rank: int, fleet: Json) -> str:
    config = fleet["config"]
    traits = [
        f"{short} {size}"
        for short in ("TP", "PP")
        if (size := config[f"{'tensor' if short == 'TP' else 'pipeline'}_parallel_size"]) > 1
    ]
    traits += [own] if (own := config.get("quantization", "none")) != "none" else []
    traits += ["disaggregated"] * ("prefill_replicas" in config)
    return ", ".join([f"#{rank}: {fleet['gpus']} x {fleet['device']}", *traits])
