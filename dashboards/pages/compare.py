"""Two runs side by side. Against a measured run, a simulated one's difference is its error."""

from dash import html

from testbed.config.groups.engine import EngineSettings
from testbed.config.settings import settings_where
from testbed.dashboards import parts
from testbed.dashboards.curves import Entry
from testbed.dashboards.figures.latency import distributions_plot
from testbed.dashboards.figures.plot import GREY, SKY, Plot, axis, category_axis
from testbed.dashboards.pages.curves import no_runs
from testbed.dashboards.pages.run import picker
from testbed.dashboards.parts import Part
from testbed.dashboards.run_index import Contents
from testbed.dashboards.view import View
from testbed.results.metrics.comparison import FIGURE_TITLES, compare
from testbed.results.report.comparison import figure_sheet, setting_sheet
from testbed.results.report.describe import describe_deployment, describe_load
from testbed.results.report.text import percent
from testbed.results.storage.store import reading

# These tell the back ends apart, and not what was asked of them.
_BACKEND_SETTINGS = settings_where(lambda flag: flag.describes_backend)
_ERRORS_NAMED = {"mean_ttft_ms": "mean TTFT", "mean_tpot_ms": "mean TPOT", "output_throughput": "throughput"}


def draw(contents: Contents, view: View) -> list[Part]:
    if not contents.runs:
        return no_runs()
    if len(contents.runs) == 1:
        return [
            html.H1("Compare"),
            html.P(["There is only one run. Make more with ", parts.link("What if", "/what-if"), "."]),
        ]
    a: Entry = contents.named(contents.runs, view.params.get("a") or next(iter(contents.runs)))
    b: Entry = contents.named(contents.runs, view.params.get("b") or _closest(a, contents).name)
    return [parts.side_by_side(picker(contents, "A", "a", a), picker(contents, "B", "b", b)), *set_beside(a, b, view)]


def set_beside(a: Entry, b: Entry, view: View) -> list[Part]:
    mixed = a.run.backend != b.run.backend
    names = ("Measured", "Simulated") if mixed else ("A", "B")
    if mixed and a.run.backend == "sim":
        a, b = b, a
    with reading(f"{a.name} or {b.name}"):
        comparison = compare(a.run, b.run)
        title = "Error" if mixed else "B against A"
        figures, settings = comparison["figures"], setting_sheet(comparison, names)
        changes = {FIGURE_TITLES[key]: own["change"] for key, own in figures.items() if own["change"] is not None}
        verdict: list[Part] = []
        if mixed:
            errors = ", ".join(
                f"{name} by {percent(figures[key]['change'], True)}" for key, name in _ERRORS_NAMED.items()
            )
            # A server does not tell most of its settings.
            others = [
                name
                for name, (ours, _) in comparison["settings"].items()
                if name not in _BACKEND_SETTINGS
                and not (a.run.is_remote and ours is None and name in EngineSettings.model_fields)
            ]
            if others:
                title = "Difference"
            verdict = [
                parts.finding(
                    f"The runs differ in {', '.join(others)}, so this is not the simulator's error."
                    if others
                    else f"The simulator misses {errors}."
                )
            ]
            if a.run.info["hardware"]["device"] != b.run.info["hardware"]["device"]:
                verdict += parts.notices(["The runs are of different devices. Simulate with a --profile of this one."])
        pair = dict(zip(names, (a, b), strict=True))
        return [
            html.H1("Simulated against measured" if mixed else "Compare"),
            parts.facts(
                (name, f"{own.name}. {describe_deployment(own.run)}. {describe_load(own.run)}, {own.load}.")
                for name, own in pair.items()
            ),
            *verdict,
            parts.section(
                "Settings that differ",
                parts.table("settings", settings, view) if settings.rows else html.P("No setting differs."),
            ),
            parts.section(
                "Latency distributions",
                parts.graph("distributions", distributions_plot({name: own.run for name, own in pair.items()})),
            ),
            parts.section(
                "Figures",
                parts.side_by_side(
                    parts.table("figures", figure_sheet(comparison, names, title), View(in_report=True)),
                    parts.graph("changes", _changes_plot(changes, title)),
                ),
            ),
        ]


def _closest(entry: Entry, contents: Contents) -> Entry:
    """A run at the same load, on the other back end if there is one, and with the fewest other settings."""

    def distance(other: Entry) -> tuple[bool, bool, bool, float, int]:
        differing = sum(value != other.setup.get(name, value) for name, value in entry.setup.items())
        other_model = other.setup["model"] != entry.setup["model"]
        apart = abs(min(other.load.rate, 1e9) - min(entry.load.rate, 1e9))
        return other.load != entry.load, other_model, other.run.backend == entry.run.backend, apart, differing

    return min((other for other in contents.runs.values() if other is not entry), key=distance)


def _changes_plot(changes: dict[str, float], title: str) -> Plot:
    """A bar stops at 100%, so that one large change does not flatten the others."""
    plot = Plot(100 + 27 * len(changes), bargap=0.35)
    panel = plot.panel(
        axis(f"{title} (%)", tickformat="+,~r", zeroline=True, zerolinecolor=GREY),
        category_axis("", list(changes), autorange="reversed", dtick=1),
    )
    panel.add(
        type="bar",
        x=[100 * min(1, change) for change in changes.values()],
        y=list(changes),
        text=[f"{percent(change, True)} ▸" * (change > 1) for change in changes.values()],
        customdata=[str(percent(change, True)) for change in changes.values()],
        hovertemplate="%{y}: %{customdata}<extra></extra>",
        orientation="h",
        marker={"color": SKY},
        textposition="inside",
    )
    return plot
