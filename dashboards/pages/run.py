"""One run, and why it went as it did."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from dash import dcc, html

from testbed.config.units import NS_PER_S
from testbed.dashboards import parts
from testbed.dashboards.bottleneck import what_limits
from testbed.dashboards.curves import Entry
from testbed.dashboards.figures.latency import distributions_plot, ttft_plot
from testbed.dashboards.figures.over_time import over_time_plot
from testbed.dashboards.figures.plot import Plot
from testbed.dashboards.figures.roofline import roofline_plot
from testbed.dashboards.figures.server import server_plot
from testbed.dashboards.figures.timeline import REQUESTS_SHOWN, timeline_plot
from testbed.dashboards.pages.curves import no_runs
from testbed.dashboards.parts import Part
from testbed.dashboards.records import RunRecords
from testbed.dashboards.run_index import Contents
from testbed.dashboards.view import View, url
from testbed.results.report import run_report
from testbed.results.report.describe import describe_deployment, describe_engine, describe_load
from testbed.results.storage.store import reading
from testbed.results.storage.tables import SAMPLES
from testbed.studies.search.advice import own_command


def draw(contents: Contents, view: View) -> list[Part]:
    if not (contents.runs or "id" in view.params):
        return no_runs()
    entry: Entry = contents.named(contents.runs, view.params.get("id") or next(iter(contents.runs)))
    with reading(entry.name):
        return [picker(contents, "Run", "id", entry), *explain(entry, View("run", {**view.params, "id": entry.name}))]


def picker(contents: Contents, title: str, param: str, chosen: Entry) -> Part:
    options = {name: f"{name}: {entry.title}, {entry.load}" for name, entry in contents.runs.items()}
    return parts.controls(parts.choice(title, param, options, chosen.name, wide=True))


def explain(entry: Entry, view: View) -> list[Part]:
    run = entry.run
    # Reading and arithmetic leave the interpreter free, so a long run's parts are worked out side by side.
    with ThreadPoolExecutor() as pool:
        tails, records = pool.submit(distributions_plot, {entry.name: run}), RunRecords(run)
        in_time = pool.submit(_in_time, records, view) if len(records.busy_ns) else None
        ttft = None if run.is_remote else pool.submit(ttft_plot, records)
        limit = what_limits(records)
        latencies = (
            _latencies(roofline_plot(records), tails.result(), ttft.result() if ttft else None, records)
            if run.summary["completed"]
            else []
        )
    summary = run.summary
    lines = [
        *run_report.overview_lines(run).items(),
        *(("SLO", run_report.verdict_text(own)) for own in summary["slos"]),
    ]
    if (capacity := summary.get("capacity")) and capacity["low"]:
        lines.insert(0, ("Capacity", f"{capacity['rate']:.3g} requests/s, and this is the fastest run that held"))
    downloads = [
        html.A(f"Download {table} as CSV", href=url(f"csv/{table}", id=entry.name), download=f"{table}.csv")
        for table in ("requests", SAMPLES if run.is_remote else "steps")
    ]
    return [
        html.H1(describe_deployment(run)),
        parts.note(f"{entry.name}: {describe_load(run)}. {describe_engine(run)}."),
        parts.finding(limit),
        *parts.notices(summary["warnings"]),
        parts.side_by_side(parts.facts(lines), parts.table("latencies", run_report.latency_sheet(summary), view)),
        *map(parts.note, run_report.trust_lines([run])),
        *latencies,
        *(in_time.result() if in_time else _from_outside(records) if run.is_remote else ()),
        *(
            parts.section(
                f"By {sheet.headers[0].lower()}", parts.table(sheet.headers[0].split()[0].lower(), sheet, view)
            )
            for sheet in run_report.breakdown_sheets(summary)
        ),
        html.Div(
            parts.section(
                "Take it further",
                parts.command(own_command(summary, str(run.path))),
                html.Nav([parts.link("Compare with another run", url("compare", a=entry.name)), *downloads]),
            ),
            className=parts.INTERACTIVE,
        ),
    ]


def _latencies(roofline: Plot | None, tails: Plot, ttft: Plot | None, records: RunRecords) -> list[Part]:
    distributions = parts.section("Latency distributions", parts.graph("distributions", tails))
    if ttft is None:
        return [distributions]
    return [
        distributions,
        parts.side_by_side(
            parts.section(
                "What TTFT is made of",
                parts.graph("ttft", ttft),
                caption="Queueing lasts until a request is first admitted, and includes the front end's time.",
            ),
            parts.section(
                "Steps on the roofline", roofline and parts.graph("roofline", roofline), caption=_roof(records)
            ),
        ),
    ]


def _roof(records: RunRecords) -> str:
    works = [worked[0] for worked in records.worked if worked]
    if not works:
        return "There is none, since the steps of this run were not priced from a model's sizes."
    if not all(work.peak_flops_per_s for work in works):
        return "The peaks of this device are not known, so the steps have no roof above them."
    drafts = " Drafts are not counted." * bool(records.run.summary.get("draft_tokens"))
    return f"Under the slope a step waits for memory, and under the flat for arithmetic.{drafts}"


def _from_outside(records: RunRecords) -> list[Part]:
    caption = "The first is the client's own count. Any others are the server's, sampled once a second."
    return [parts.section("Over time", parts.graph("over-time", server_plot(records)), caption=caption)]


def _in_time(records: RunRecords, view: View) -> list[Part]:
    """At first the timeline is at the request that waited longest for its first token."""
    requests = records.requests
    slowest = int(np.nan_to_num(requests["ttft_ms"]).argmax())
    replicas = {str(own): records.replica_title(own) for own in sorted(records.pool_of)}
    replica = view.choice("replica", replicas, str(max(0, requests["replica"][slowest])))
    try:
        at_s = float(view.params.get("at", "nan"))
    except ValueError:
        at_s = math.nan
    where = f"{at_s:,.6g} s" if math.isfinite(at_s) else "the one with the longest TTFT"
    at_ns = at_s * NS_PER_S if math.isfinite(at_s) else requests["due_ns"][slowest]
    shown = f"{at_ns / NS_PER_S:.6g}"
    return [
        parts.section(
            "Over time",
            parts.graph("over-time", over_time_plot(records, int(replica)), view.awaiting("at")),
            parts.hint("Click a moment to see it in the timeline."),
            caption="Queue, batch and KV use are the highest in each four-hundredth of the run, so no spike is lost.",
        ),
        parts.section(
            "Timeline",
            parts.controls(
                parts.choice("Replica", "replica", replicas, replica),
                parts.field("Time (s)", dcc.Input(id={"param": "at", "was": shown}, value=shown, debounce=True)),
            ),
            parts.graph("timeline", timeline_plot(records, int(replica), at_ns)),
            caption=f"Up to {REQUESTS_SHOWN} requests around {where}, and the steps of {replicas[replica].lower()}.",
        ),
    ]
