"""A run's latencies: their distributions out to the slowest request, and what TTFT is made of."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from testbed.config.units import NS_PER_MS
from testbed.dashboards.curves import slos_of
from testbed.dashboards.figures.plot import GREY, ORANGE, Plot, axis, category_axis, colour, plain
from testbed.dashboards.records import RunRecords
from testbed.results.report.text import METRIC_TITLES
from testbed.results.run import Run
from testbed.results.storage.stored import distribution_of, in_window

_POINTS_A_NINE = 30
_CLASSES = {"Fastest half": 0, "p50 to p90": 0.5, "p90 to p99": 0.9, "Slowest 1%": 0.99}


def distributions_plot(runs: Mapping[str, Run]) -> Plot:
    """Each further nine of a percentile takes the same width, and the last point is the maximum."""
    plot = Plot(280, columns=len(METRIC_TITLES))
    for metric, title in METRIC_TITLES.items():
        samples = [distribution_of(run, metric) for run in runs.values()]
        most = math.log10(max(10, *map(len, samples)))
        nines = range(0, math.floor(most) + 1, 1 + int(most / 4.5))
        names = ["0" if nine == 0 else f"{100 - 10.0 ** (2 - nine):.{max(0, nine - 2)}f}" for nine in nines]
        ticks = {"tickvals": list(nines), "ticktext": names, "tickangle": 0}
        if most > 5.5:
            ticks = {"tickvals": [0, 2, 5], "ticktext": ["0", "99", "99.999"], "tickangle": 0}
        panel = plot.panel(axis("Percentile (%)", **ticks), axis(f"{title} (ms)"))
        for index, ((name, run), sample) in enumerate(zip(runs.items(), samples, strict=True)):
            if not len(sample):
                continue
            last = math.log10(len(sample))
            xs = [*(np.arange(math.ceil(last * _POINTS_A_NINE)) / _POINTS_A_NINE).tolist(), last]
            quantiles = [*(1 - 10**-x for x in xs[:-1]), 1]
            panel.add(
                x=xs,
                y=[sample.statistic(quantile) for quantile in quantiles],
                text=[*(f"p{100 * quantile:.6g}" for quantile in quantiles[:-1]), "max"],
                mode="lines" if last else "markers",
                line={"color": colour(index), "dash": "6px,4px" if len(runs) > 1 and run.backend == "sim" else "solid"},
                hovertemplate="%{text}: %{y:,.4~r} ms<extra></extra>",
                name=plain(name) if len(runs) > 1 else None,
                meta=metric,
            )
        for name, slo in {name: slo for run in runs.values() for name, slo in slos_of(run).items()}.items():
            if slo.metric == metric:
                panel.rule(slo.limit_ns / NS_PER_MS, f"SLO {name}")
    return plot


def ttft_plot(records: RunRecords) -> Plot:
    requests = records.requests
    rows = np.flatnonzero(in_window(records.run, requests["due_ns"]) & ~np.isnan(requests["ttft_ms"]))
    firsts = [math.floor(share * len(rows)) for share in _CLASSES.values()]
    rows = rows[np.argpartition(requests["ttft_ms"][rows], firsts)] if len(rows) else rows
    edges = pairwise([*firsts, len(rows)])
    groups = {"All": rows} | {name: rows[low:high] for name, (low, high) in zip(_CLASSES, edges, strict=True)}
    groups = {name: own for name, own in groups.items() if len(own)}
    plot = Plot(320, barmode="stack", bargap=0.35)
    panel = plot.panel(
        axis("Mean time (ms)"), category_axis("Requests, by their TTFT", list(groups), autorange="reversed")
    )
    phases = {
        "Queueing": ("due_ns", "admitted_ns", GREY),
        records.prefill_title: ("admitted_ns", "first_token_ns", ORANGE),
    }
    for name, (start, end, shade) in phases.items():
        spans_ms = (requests[end] - requests[start]) / NS_PER_MS
        means = [float(spans_ms[own].mean()) for own in groups.values()]
        look = {"orientation": "h", "marker": {"color": shade}, "hovertemplate": "%{x:,.4~r} ms"}
        panel.add(type="bar", x=means, y=list(groups), name=name, **look)
    return plot
