"""The first page: the curves, their capacities, and every run."""

from collections.abc import Sequence

from dash import dcc, html

from testbed.config.slo import parse_statistic
from testbed.dashboards import parts
from testbed.dashboards.curves import LISTED_FIGURES, Curve, curves_of, labels_of
from testbed.dashboards.figures.curves import THROUGHPUTS, Line, curves_plot
from testbed.dashboards.figures.plot import COLOURS
from testbed.dashboards.parts import Part
from testbed.dashboards.run_index import Contents
from testbed.dashboards.view import View, url
from testbed.errors import InputError
from testbed.results.report.run_report import bounds_text, trust_lines
from testbed.results.report.text import METRIC_TITLES, Sheet, number
from testbed.results.storage.store import reading
from testbed.results.storage.stored import Estimate

_STATISTICS = ("mean", "p50", "p90", "p95", "p99", "p99.9", "max")


def draw(contents: Contents, view: View) -> list[Part]:
    if not contents.runs:
        return [*no_runs(), damaged(contents, view)]
    curves = curves_of(contents.runs.values())
    labels = dict(zip(curves, labels_of(list(curves.values())), strict=True))
    keys = [key for key in dict.fromkeys(view.params.get("curves", "").split(",")) if key in curves]
    keys = keys or (list(reversed(curves)) if view.in_report and len(curves) <= len(COLOURS) else first_shown(curves))
    picker = parts.choice(f"Curves ({len(keys)} of {len(curves)})", "curves", labels, keys, wide=True)
    rows = [[entry.name, labels[entry.curve], *entry.cells] for entry in contents.runs.values()]
    headers = [
        "Run",
        "Configuration",
        "Sent req/s",
        "Seed",
        "Requests",
        *LISTED_FIGURES.values(),
        "Steady",
        "SLO met",
        "Holds",
    ]
    links = [url("run", id=name) for name in contents.runs]
    return [
        html.H1("Curves"),
        *parts.notices([f"{len(contents.damaged)} damaged, and listed at the end."] * bool(contents.damaged)),
        *chart([curves[key] for key in keys], view, picker),
        parts.note(f"These are {len(keys)} of {len(curves)} configurations.") if len(keys) < len(curves) else None,
        parts.section(f"All runs ({len(rows):,})", parts.table("runs", Sheet(headers, rows, 2), view, links)),
        damaged(contents, view),
    ]


def first_shown(curves: dict[str, Curve]) -> list[str]:
    """The newest sweep, and others with its SLOs while there are colours, in the order in which they were made."""
    ranked = sorted(curves, key=lambda key: len(curves[key].points) < 2)
    chosen = [key for key in ranked if curves[key].first.slos == curves[ranked[0]].first.slos][: len(COLOURS)]
    return [key for key in reversed(curves) if key in chosen]


def chart(curves: Sequence[Curve], view: View, picker: Part = None, earlier: int = 0) -> list[Part]:
    """At first it shows what the newest SLO limits. So many of the first curves are marked as `earlier`."""
    slo = next((own for curve in reversed(curves) for own in curve.first.slos.values()), None)
    metric = view.choice("metric", METRIC_TITLES, slo.metric if slo else "e2e")
    throughput = view.choice("throughput", THROUGHPUTS, "request_throughput")
    statistic, faults = slo.statistic if slo else "p99", []
    if asked := view.params.get("statistic"):
        try:
            statistic = parse_statistic(asked if asked[0].isalpha() else f"p{asked}")
        except ValueError as error:
            faults.append(f"{asked[:40]} cannot be drawn: {error}.")
    labelled = enumerate(zip(labels_of(curves), curves, strict=True))
    lines = [Line("Earlier: " * (index < earlier) + label, curve, []) for index, (label, curve) in labelled]
    for line in lines:
        for point in line.curve.points:
            try:
                with reading(point.entries[0].name):
                    line.latencies.append(point.latency(statistic, metric))
            except InputError as error:
                line.latencies.append(Estimate(None))
                faults.append(str(error))
    loads = {entry.traffic for line in lines for point in line.curve.points for entry in point.entries}
    typed = dcc.Input(id={"param": "statistic", "was": ""}, placeholder="97.5", debounce=True, value="")
    return [
        parts.controls(
            parts.choice("Latency", "metric", METRIC_TITLES, metric),
            parts.choice("Statistic", "statistic", {name: name for name in (*_STATISTICS, statistic)}, statistic),
            parts.field("Or any percentile", typed),
            parts.choice("Throughput", "throughput", THROUGHPUTS, throughput),
            picker,
        ),
        *parts.notices(faults),
        parts.graph("curves", curves_plot(lines, statistic, metric, throughput), View("run").awaiting("id")),
        parts.note(f"Every curve is of {loads.pop()}.") if len(loads) == 1 else None,
        parts.note(
            "Dashed lines with circles are simulated, and solid lines with squares are measured. Bands are 95% "
            "intervals for the randomness of the load. A point holds if it clearly meets its SLOs, and its run is "
            "long enough to show that it keeps up."
        ),
        parts.hint("Click a point to open its run."),
        parts.table("capacities", _capacities(lines), view),
        *parts.notices(f"{label}: {bounds_text(curve.bounds)}" for label, curve, _ in lines if curve.bounds.undecided),
        *map(parts.note, trust_lines([entry.run for curve in curves for entry in curve.entries])),
    ]


def no_runs() -> list[Part]:
    return [
        html.H1("No runs yet"),
        html.P("Simulate Llama-3.1-8B on an H100 from idle to overload, and then change what you like."),
        parts.button("Make a first curve", "start"),
        html.P("Or in a terminal:"),
        parts.command("testbed sim --request-rate 5,10,20,30,40,50 --slo 'p99_e2e<500ms'"),
    ]


def damaged(contents: Contents, view: View) -> Part:
    sheet = Sheet(["Folder", "Reason"], list(contents.damaged.items()), 2)
    return parts.section("Damaged", parts.table("damaged", sheet, view)) if contents.damaged else None


def _capacities(lines: Sequence[Line]) -> Sheet:
    rows = []
    for label, curve, _ in lines:
        goodput = curve.capacity.figure("request_goodput").value if curve.capacity else None
        slos = ", ".join(map(str, curve.first.slos)) or "none"
        rows.append([label, slos, *map(number, (curve.bounds.holds_at, curve.bounds.fails_at, goodput))])
    return Sheet(["Curve", "SLOs", "Holds at req/s", "Fails at req/s", "Goodput at capacity req/s"], rows, 2)
