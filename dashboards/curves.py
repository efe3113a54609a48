"""Latency against throughput: one line for each configuration, one point for each rate."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import plotly.graph_objects as go

from testbed.config.slo import parse_slos
from testbed.config.units import NS_PER_MS
from testbed.results.comparison import setup_of
from testbed.results.run import Run
from testbed.results.sample import latency_key

METRICS = {"e2e": "end-to-end latency", "ttft": "TTFT", "tpot": "TPOT", "itl": "ITL"}
THROUGHPUTS = {"request_throughput": "requests/s", "output_throughput": "output tokens/s"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# These move a run along its curve, or do not move it at all.
_NOT_CONFIGURATION = {"request_rate", "max_concurrency", "num_prompts", "duration", "seed", "slo", "trim"}


@dataclass(frozen=True)
class Curve:
    label: str
    # In order of offered load.
    runs: list[Run]


def group_runs(runs: Sequence[Run]) -> list[Curve]:
    """Labels name the model and the device, and any other setting that differs between curves."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps([_title(run), _configuration(run)], sort_keys=True), []).append(run)
    curves = []
    for group in groups.values():
        title, own = _title(group[0]), _configuration(group[0])
        rivals = [_configuration(other[0]) for other in groups.values() if _title(other[0]) == title]
        differing = {name: value for name, value in own.items() if any(rival.get(name) != value for rival in rivals)}
        # These follow from the others, unless the user set them.
        for name in ("num_blocks", "max_model_len"):
            if group[0].config.get(name) is None:
                differing.pop(name, None)
        details = [f"{name}={_short(name, value)}" for name, value in differing.items() if value is not None]
        curves.append(Curve(", ".join([title, *details]), sorted(group, key=_offered_load)))
    return curves


def _title(run: Run) -> str:
    kind = "simulated" if run.backend == "sim" else "measured"
    return f"{PurePath(run.config['model']).name} on {run.info['hardware']['device']} ({kind})"


def _configuration(run: Run) -> dict[str, Any]:
    settings = setup_of(run)
    # Some policies go by the SLOs.
    steered = settings["chunking"] != "budget" or settings["scheduler"] == "deadline" or settings["policy_source"]
    left_out = {*_NOT_CONFIGURATION, "gpu", "device"} - ({"slo"} if steered else set())
    return {name: value for name, value in settings.items() if name not in left_out}


def _short(name: str, value: Any) -> Any:
    return PurePath(value).name if name == "trace" else value


def _offered_load(run: Run) -> tuple[float, float]:
    return run.summary["request_rate"] or float("inf"), run.config["max_concurrency"] or float("inf")


def curves_figure(curves: Sequence[Curve], metric: str, statistic: str, throughput: str) -> go.Figure:
    """Simulated lines are dashed and measured ones solid. A hollow point is a run that did not keep up."""
    figure = go.Figure()
    key = latency_key(statistic, metric)
    for index, curve in enumerate(curves):
        summaries = [run.summary for run in curve.runs]
        figure.add_scatter(
            x=[summary[throughput] for summary in summaries],
            y=[summary[key] for summary in summaries],
            text=[_load(run) for run in curve.runs],
            # Plotly reads tags in its labels.
            name=html.escape(curve.label, quote=False),
            mode="lines+markers",
            line={
                "color": _COLOURS[index % len(_COLOURS)],
                "dash": "dash" if curve.runs[0].backend == "sim" else "solid",
            },
            marker={
                "size": 9,
                "symbol": ["circle-open" if s["steady"] is False else "circle" for s in summaries],
            },
            hovertemplate=f"%{{text}}<br>%{{x:,.4~r}} {THROUGHPUTS[throughput]}<br>%{{y:,.4~r}} ms<extra></extra>",
        )
    slos = parse_slos(text for curve in curves for run in curve.runs for text in run.config["slo"])
    for slo in slos:
        if (slo.statistic.replace("p50", "median"), slo.metric) == (statistic, metric):
            label = {"text": html.escape(f"SLO {slo}"), "textposition": "start", "yanchor": "bottom"}
            figure.add_hline(slo.limit_ns / NS_PER_MS, line={"color": "#666", "dash": "dot", "width": 1}, label=label)
    return figure.update_layout(
        template="plotly_white",
        xaxis={"title": f"Throughput ({THROUGHPUTS[throughput]})", "rangemode": "tozero"},
        yaxis={
            "title": f"{statistic} {METRICS[metric]} (ms)",
            "type": "log",
            "tickformat": ",~r",
            "dtick": "D2",
        },
        legend={"x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        showlegend=True,
        margin={"l": 70, "r": 20, "t": 30, "b": 60},
    )


def _load(run: Run) -> str:
    rate, concurrency = _offered_load(run)
    if rate < float("inf"):
        return f"{rate:.4g} requests/s offered"
    return f"{concurrency} clients" if concurrency < float("inf") else "all at once"
