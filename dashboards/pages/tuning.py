"""A tuning study or a plan, while it runs and once it has an answer."""

from typing import Any

from dash import html

from testbed.config.groups.deployment import DEFAULT_MODEL
from testbed.dashboards import parts
from testbed.dashboards.figures import tuning as figures
from testbed.dashboards.parts import Part
from testbed.dashboards.run_index import Contents, RunIndex, Study
from testbed.dashboards.view import View, url
from testbed.results.report.run_report import trust_lines
from testbed.results.report.text import Sheet, number, setting_text
from testbed.results.storage.store import reading
from testbed.studies.planning import report as of_a_plan
from testbed.studies.search.advice import own_command
from testbed.studies.search.journal import progress_of
from testbed.studies.tuning import report

Json = dict[str, Any]


def draw(contents: Contents, view: View) -> list[Part]:
    if not (study := _chosen(contents, view)):
        return []
    options = {name: f"{name}: {setting_text(own.info['config'])}" for name, own in contents.studies.items()}
    return [parts.controls(parts.choice("Study", "id", options, study.name, wide=True))]


def follow(run_index: RunIndex, view: View) -> tuple[list[Part], bool]:
    """Also says whether it may yet change."""
    if study := _chosen(contents := run_index.contents(), view):
        return explain(study, contents, view), study.info["summary"] is None
    return [
        html.H1("No studies yet"),
        html.P("Start one in a terminal, and its progress shows here."),
        parts.command("testbed tune --slo 'p99_e2e<500ms'"),
        parts.command("testbed plan --slo 'p99_e2e<500ms' --request-rate 200 --gpu h100,a100"),
    ], True


def explain(study: Study, contents: Contents, view: View) -> list[Part]:
    info, summary = study.info, study.info["summary"]
    with reading(study.name):
        asked = {name: value for name, value in info["config"].items() if name != "model"}
        kind = "Fleet plan" if info["kind"] == "plan" else "Tuning"
        source = {"real": "measured", "hybrid": "simulated and then measured"}.get(
            asked.get("backend", ""), "simulated"
        )
        heading = [
            html.H1(f"{kind} for {setting_text(info['config'].get('model', DEFAULT_MODEL))}, {source}"),
            parts.note(f"{study.name}: {setting_text(asked)}"),
        ]
        if summary is None:
            return heading + _unfinished(progress_of(study.path), view)
        answer, details = _plan(summary, view) if info["kind"] == "plan" else _tuning(summary, contents, view)
        return [*heading, *answer, *parts.notices(summary["warnings"]), _commands(study, view), *details]


def _chosen(contents: Contents, view: View) -> Study | None:
    name = view.params.get("id") or next(iter(contents.studies), None)
    return contents.named(contents.studies, name) if name else None


def _unfinished(progress: Json, view: View) -> list[Part]:
    stage = "{stage}: {done} of {total}".format_map(progress) if "stage" in progress else "Starting"
    state = [parts.progress(stage, progress.get("done", 0), progress.get("total", 1))]
    if not progress["running"]:
        state = parts.notices([f"It was stopped ({stage}). Run the same command again to resume it."])
    return state + (_search(progress, view) if progress.get("trials") else [])


def _tuning(summary: Json, contents: Contents, view: View) -> tuple[list[Part], list[Part]]:
    if not summary["feasible"]:
        return [parts.finding(f"No feasible configuration. {summary['reason']}")], _search(summary, view)
    importance = summary["importance"] and parts.graph("importance", figures.importance_plot(summary["importance"]))
    confirmed = [
        own for own in contents.runs.values() if summary["run_dir"].endswith(f"/{own.name.rpartition('/')[2]}")
    ]
    answer = [
        parts.finding(f"{report.gain_text(summary)[0]} {report.binds_text(summary)}"),
        parts.side_by_side(
            parts.section("Advice", parts.table("advice", report.sides_sheet(summary), view)),
            parts.section(
                "Which settings matter",
                importance or None,
                caption="The share of the result that goes when one setting is put back to its default."
                if importance
                else "This is known only where a search for capacity gained some.",
            ),
        ),
        *(
            parts.section(title, parts.table("finalists", own, view))
            for title, own in report.finalist_sheets(summary).items()
        ),
    ]
    for entry in confirmed[:1]:
        answer += map(parts.note, trust_lines([entry.run]))
        answer.append(
            html.Nav(
                parts.link("Open the run that confirmed it", url("run", id=entry.name)), className=parts.INTERACTIVE
            )
        )
    return answer, _search(summary, view)


def _search(study: Json, view: View) -> list[Part]:
    """`study` is a summary, or a note of progress."""
    trials, found = study["trials"], []
    if study["searched"]:
        found.append(
            parts.section(
                "Goodput landscape",
                parts.graph("landscape", figures.landscape_plot(study)),
                caption="Every trial, by each setting. The shade reaches the best capacity found at a value.",
            )
        )
    for title, sheet in report.front_sheets(study).items():
        found.append(
            parts.section(title, parts.graph("pareto", figures.pareto_plot(study)), parts.table("pareto", sheet, view))
        )
    rows = [
        [
            *(number(index), trial["state"], trial["error"] or trial["binds"] or number(None)),
            *report.values_of(study, trial),
            *(number(trial[key]) for key in ("request_rate", "request_goodput")),
        ]
        for index, trial in enumerate(trials, 1)
    ]
    sheet = Sheet(["Trial", "State", "What binds", *study["searched"], "Capacity req/s", "Goodput req/s"], rows, 3)
    history = parts.graph("history", figures.history_plot(study))
    return [
        *found,
        parts.section("Trials", history, parts.table("trials", sheet, view), caption=f"{report.trials_text(trials)}."),
    ]


def _plan(summary: Json, view: View) -> tuple[list[Part], list[Part]]:
    answer = [parts.finding(" ".join(f"{line.rstrip('.')}." for line in of_a_plan.opening(summary)))]
    if summary["feasible"]:
        ranking = parts.graph("fleets", figures.fleets_plot(summary["fleets"]))
        table = parts.table("fleets", of_a_plan.fleet_sheet(summary), view)
        answer.append(parts.section("Fleet ranking", ranking, table, *map(parts.note, of_a_plan.remarks(summary))))
    return answer, []


def _commands(study: Study, view: View) -> Part:
    summary = study.info["summary"]
    if not summary["feasible"]:
        return None
    if command := summary.get("launch_command"):
        return parts.section("To start it", parts.command(command))
    here = None if view.in_report else parts.command(own_command(summary, str(study.path.absolute() / "config.yaml")))
    lines = map(parts.command, summary["vllm_command"].splitlines())
    return parts.section("To run it", *lines, *parts.notices(summary["vllm_notes"]), here)
