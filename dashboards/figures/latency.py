"""A run's latencies: their distributions out to the slowest request, and what TTFT is made of."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.config.slo import Slo
from testbed.config.units import NS_PER_MS
from testbed.dashboards.figures.plot import (
    GREY,
    ORANGE,
    RUN_DASHES,
    Panel,
    Plot,
    axis,
    category_axis,
    nth_colour,
    safe_label,
)
from testbed.dashboards.run_entry import slos_of
from testbed.dashboards.run_records import RunRecords
from testbed.json_types import Json
from testbed.results.metrics.distribution import Distribution
from testbed.results.report.text import METRIC_TITLES
from testbed.results.run import Run
from testbed.results.storage.stored import distribution_of, in_window

# A percentile's place on its axis is its number of nines: 1 for the p90, 2 for the p99, and so on.
_POINTS_PER_NINE = 30
# The quantile of TTFT at which each group of requests starts.
_TTFT_GROUPS = {"Fastest half": 0, "p50 to p90": 0.5, "p90 to p99": 0.9, "Slowest 1%": 0.99}


def distributions_plot(runs: Mapping[str, Run]) -> Plot:
    """Plots each latency against its percentile, with a line for each of the named runs."""
    slos: dict[str, Slo] = {}
    for run in runs.values():
        slos |= slos_of(run)
    plot = Plot(280, columns=len(METRIC_TITLES))
    for metric, title in METRIC_TITLES.items():
        distributions = {name: distribution_of(run, metric) for name, run in runs.items()}
        panel = plot.panel(_percentile_axis(max(map(len, distributions.values()))), axis(f"{title} (ms)"))
        for index, (name, run) in enumerate(runs.items()):
            line = {"color": nth_colour(index), "dash": "solid"}
            legend_name = None
            if len(runs) > 1:
                line["dash"] = RUN_DASHES[run.backend == "sim"]
                legend_name = safe_label(name)
            _add_distribution(panel, distributions[name], line=line, name=legend_name, meta=metric)
        for name, slo in slos.items():
            if slo.metric == metric:
                panel.add_horizontal_line(slo.limit_ns / NS_PER_MS, f"SLO {name}")
    return plot


def ttft_plot(records: RunRecords) -> Plot:
    """Splits the mean TTFT into queueing and prefill, for all requests and from the fastest to the slowest."""
    groups = _rows_by_ttft(records)
    plot = Plot(320, barmode="stack", bargap=0.35)
    panel = plot.panel(
        axis("Mean time (ms)"), category_axis("Requests, by their TTFT", list(groups), autorange="reversed")
    )
    for name, start, end, colour in (
        ("Queueing", "due_ns", "admitted_ns", GREY),
        (records.prefill_title, "admitted_ns", "first_token_ns", ORANGE),
    ):
        spans_ms = (records.requests[end] - records.requests[start]) / NS_PER_MS
        panel.add(
            type="bar",
            x=[float(spans_ms[rows].mean()) for rows in groups.values()],
            y=list(groups),
            name=name,
            orientation="h",
            marker={"color": colour},
            hovertemplate="%{x:,.4~r} ms",
        )
    return plot


def _percentile_axis(samples: int) -> Json:
    """Makes an axis on which each further nine takes the same width."""
    max_nines = math.log10(max(10, samples))
    if max_nines > 5.5:
        return axis("Percentile (%)", tickvals=[0, 2, 5], ticktext=["0", "99", "99.999"], tickangle=0)
    stride = 1 if max_nines < 4.5 else 2
    ticks = list(range(0, math.floor(max_nines) + 1, stride))
    labels = []
    for nines in ticks:
        decimals = max(0, nines - 2)
        labels.append(f"{100 - 10.0 ** (2 - nines):.{decimals}f}")
    return axis("Percentile (%)", tickvals=ticks, ticktext=labels, tickangle=0)


def _add_distribution(panel: Panel, distribution: Distribution, **style: Any) -> None:
    """Draws a line of percentiles whose last point is the maximum."""
    if not len(distribution):
        return
    max_nines = math.log10(len(distribution))
    nines = (np.arange(math.ceil(max_nines * _POINTS_PER_NINE)) / _POINTS_PER_NINE).tolist()
    quantiles = [1 - 10**-count for count in nines]
    panel.add(
        x=[*nines, max_nines],
        y=[distribution.statistic(quantile) for quantile in (*quantiles, 1)],
        text=[*(f"p{100 * quantile:.6g}" for quantile in quantiles), "max"],
        mode="lines" if quantiles else "markers",
        hovertemplate="%{text}: %{y:,.4~r} ms<extra></extra>",
        **style,
    )


def _rows_by_ttft(records: RunRecords) -> dict[str, NDArray[np.intp]]:
    """Returns the rows of all requests that count, and of each group of them that is not empty."""
    requests = records.requests
    rows = np.flatnonzero(in_window(records.run, requests["due_ns"]) & records.completed)
    if not len(rows):
        return {}
    starts = [math.floor(quantile * len(rows)) for quantile in _TTFT_GROUPS.values()]
    rows = rows[np.argpartition(requests["ttft_ms"][rows], starts)]
    groups = {"All": rows}
    for name, group in zip(_TTFT_GROUPS, np.split(rows, starts[1:]), strict=True):
        if len(group):
            groups[name] = group
    return groups
