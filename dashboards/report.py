"""The dashboard's pages as one HTML file that needs no server and no network."""

from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from pathlib import Path

from dash import dcc, html
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

import testbed
from testbed.dashboards import parts
from testbed.dashboards.pages import compare, curves, run, tuning
from testbed.dashboards.parts import Part
from testbed.dashboards.run_index import Contents, RunIndex
from testbed.dashboards.view import View
from testbed.errors import InputError
from testbed.results.report.text import printable
from testbed.results.storage.store import reading

# Of more runs than this, a report has the curves and the table alone.
MAX_RUNS_EXPLAINED = 12
_ATTRIBUTES = {"className": "class", "href": "href", "download": "download", "value": "value", "max": "max"}
_DRAW = """for (const data of document.querySelectorAll("script.plot")) {
  Plotly.newPlot(data.parentNode.appendChild(document.createElement("div")), JSON.parse(data.textContent));
}"""


def report(paths: Sequence[Path]) -> tuple[str, list[str]]:
    """The page, and why anything was left out. A path is of a run, a study, or a folder of them.

    Raises `InputError` if one of the paths has nothing to show.
    """
    folders = [path.parent if path.name in ("run.json", "study.json") and path.exists() else path for path in paths]
    for folder in folders:
        own = RunIndex(folder).contents() if folder.is_dir() else Contents()
        if not (own.runs or own.studies):
            raise InputError(next(iter(own.damaged.values()), f"{folder} is not a run, a study, or a folder with any."))
    contents, view = RunIndex(*folders).contents(), View(in_report=True)
    runs = list(reversed(contents.runs.values()))
    if len(runs) == len(folders):
        order = [folder.absolute() for folder in folders]
        runs.sort(key=lambda entry: order.index(entry.run.path) if entry.run.path in order else 0)
    explained = runs if len(runs) <= MAX_RUNS_EXPLAINED else []
    pages = {name: partial(tuning.explain, study, contents, view) for name, study in contents.studies.items()}
    details = {entry.name: partial(run.explain, entry, view) for entry in explained}
    articles = [_drawn(contents, *own) for own in pages.items()]
    pair = (
        _drawn(contents, "the comparison", partial(compare.set_beside, runs[0], runs[1], view))
        if len(runs) == 2
        else []
    )
    last = [_drawn(contents, *own) for own in details.items()]
    if len(runs) < 2 and not any((*articles, *last)):
        raise InputError(next(iter(contents.damaged.values())))
    overview = curves.draw(contents, view) if len(runs) > 1 else [curves.damaged(contents, view)]
    if len(explained) < len(runs):
        overview.append(parts.note(f"Single runs are explained in a report of up to {MAX_RUNS_EXPLAINED}."))
    body = [html.Article(own) for own in (*articles, overview, pair, *last) if any(part is not None for part in own)]
    return _document(body), list(contents.damaged.values())


def _drawn(contents: Contents, name: str, page: Callable[[], list[Part]]) -> list[Part]:
    try:
        with reading(name):
            return page()
    except InputError as error:
        contents.damaged[name] = str(error)
        return []


def _document(body: list[Part]) -> str:
    style = (Path(__file__).parent / "assets" / "style.css").read_text(encoding="utf-8")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>testbed report</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<style>{style}</style></head>\n<body><main>{_markup(body)}"
        f'<p class="note">Made with testbed {testbed.__version__}.</p></main>\n'
        f"<script>{get_plotlyjs()}</script>\n<script>{_DRAW}</script></body></html>\n"
    )


def _markup(part: Part) -> str:
    if part is None or isinstance(part, str):
        return escape(printable(part or "", keep="\n"))
    if isinstance(part, list | tuple):
        return "".join(map(_markup, part))
    props = part.to_plotly_json()["props"]
    if parts.INTERACTIVE in (props.get("className") or "").split():
        return ""
    if isinstance(part, dcc.Graph):
        data = to_json_plotly(props["figure"] | {"config": props["config"]}).replace("<", "\\u003c")
        return f'<script type="application/json" class="plot">{data}</script>'
    if isinstance(part, dcc.Link):
        return _markup(props["children"])
    tag = type(part).__name__.lower()
    attributes = "".join(f' {name}="{escape(props[key])}"' for key, name in _ATTRIBUTES.items() if props.get(key))
    return f"<{tag}{attributes}>{_markup(props.get('children'))}</{tag}>"
