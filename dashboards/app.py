"""The Dash app. The URL holds the whole view, so each page is drawn from it and the stored runs alone."""

import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import flask
from dash import ALL, ClientsideFunction, Dash, Input, Output, State, ctx, dcc, html, no_update

from testbed.dashboards import form, parts
from testbed.dashboards.jobs import Jobs
from testbed.dashboards.pages import compare, curves, run, tuning, what_if
from testbed.dashboards.parts import Part
from testbed.dashboards.run_index import Contents, RunIndex
from testbed.dashboards.spreadsheet import table_csv
from testbed.dashboards.view import View, url
from testbed.errors import InputError
from testbed.results.storage.store import read_table

_HERE = (Input("url", "pathname"), Input("url", "search"))


class Page(NamedTuple):
    title: str
    draw: Callable[[Contents, View], list[Part]]
    # The part below, which is drawn again every so often for as long as it says so.
    follow: Callable[[RunIndex, View], tuple[list[Part], bool]] = lambda *_: ([], False)
    every_ms: int = 2000


def make_app(folder: Path, jobs: Jobs | None = None) -> Dash:
    run_index, jobs = RunIndex(folder), Jobs() if jobs is None else jobs
    threading.Thread(target=_warm_up, args=[run_index], daemon=True).start()
    pages = {
        "": Page("Curves", curves.draw),
        "run": Page("Run", run.draw),
        "compare": Page("Compare", compare.draw),
        "tuning": Page("Tuning", tuning.draw, tuning.follow),
        "what-if": Page("What if", what_if.draw, partial(what_if.follow, jobs), 400),
    }
    app = Dash(__name__, title="testbed", update_title="", assets_folder=str(Path(__file__).parent / "assets"))
    main = [html.Div(id="page"), html.Div(id="refusal"), html.Div(id="live")]
    app.layout = [
        dcc.Location("url", refresh="callback-nav"),
        dcc.Interval(id="tick", disabled=True),
        html.Header(
            [html.Strong("testbed"), html.Nav(id="menu"), html.Span(str(folder).encode(errors="replace").decode())]
        ),
        html.Main(main),
        # With a figure in it from the start, the browser loads Plotly while the page is being worked out.
        html.Div(dcc.Graph(), hidden=True),
    ]

    drawn = Output("page", "children"), Output("menu", "children"), Output("refusal", "children")

    @app.callback(*drawn, *_HERE, State({"form_of": ALL}, "id"))
    def draw(path: str | None, query: str | None, forms: list[dict[str, str]]) -> tuple[Any, Any, None]:
        view = View.of(path, query)
        # The form keeps what was typed for as long as only its chart changes.
        if view.page == "what-if" and {"form_of": view.params.get("job")} in forms:
            return no_update, no_update, None
        menu = [dcc.Link(page.title, url(name), className="here" * (name == view.page)) for name, page in pages.items()]
        try:
            if view.page not in pages:
                raise InputError(f"There is no page called {view.page}.")
            return pages[view.page].draw(run_index.contents(), view), menu, None
        except InputError as error:
            return parts.notices([str(error)]), menu, None

    ticking = Output("tick", "disabled"), Output("tick", "interval")

    @app.callback(Output("live", "children"), *ticking, *_HERE, Input("tick", "n_intervals"))
    def follow(path: str | None, query: str | None, _: int) -> tuple[list[Part], bool, int]:
        view = View.of(path, query)
        page = pages.get(view.page, pages[""])
        try:
            found, again = page.follow(run_index, view)
        except InputError as error:
            found, again = parts.notices([str(error)]), False
        return found, not again, page.every_ms

    _add_navigation(app)
    _add_actions(app, folder, jobs)
    _add_downloads(app, run_index)
    return app


def _warm_up(run_index: RunIndex) -> None:
    """Does what the first page would otherwise wait for. Arrow and Dash both import pandas on first use."""
    import_module("pandas")
    run_index.contents()


def _add_navigation(app: Dash) -> None:
    """The functions are in `assets/view.js`."""
    sources = {
        "choose": Input({"param": ALL, "was": ALL}, "value"),
        "turn": Input({"turn_to": ALL}, "n_clicks"),
        "open": Input({"graph": ALL, "leads_to": ALL}, "clickData"),
    }
    for name, source in sources.items():
        to_url = Output("url", "href", allow_duplicate=True)
        app.clientside_callback(ClientsideFunction("view", name), to_url, source, prevent_initial_call=True)


def _add_actions(app: Dash, folder: Path, jobs: Jobs) -> None:
    @app.callback(
        Output("url", "href", allow_duplicate=True),
        Output("refusal", "children", allow_duplicate=True),
        Input({"action": ALL}, "n_clicks"),
        State({"setting": ALL}, "value"),
        State("url", "search"),
        prevent_initial_call=True,
    )
    def act(_: list[int | None], typed: list[Any], query: str | None) -> tuple[Any, Any]:
        # A button that has just been drawn also calls this.
        clicked = [own for own in ctx.triggered if own["value"]]
        if not clicked:
            return no_update, no_update
        shown = View.of("", query).params.get("job") or jobs.newest_running()
        if ctx.triggered_id["action"] == "cancel":
            jobs.cancel(shown)
            return no_update, None
        names = (state["id"]["setting"] for state in ctx.states_list[0])
        try:
            values = form.checked(dict(zip(names, typed, strict=True)) or form.FIRST_VALUES)
            jobs.cancel(shown)
            return url("what-if", **values, job=jobs.start(values, folder).name), None
        except InputError as error:
            return no_update, parts.notices([str(error)])


def _add_downloads(app: Dash, run_index: RunIndex) -> None:
    def download(table: str) -> flask.Response:
        contents = run_index.contents()
        try:
            entry = contents.named(contents.runs, flask.request.args.get("id", ""))
            return flask.Response(table_csv(read_table(entry.run, table)), mimetype="text/csv")
        except InputError as error:
            return flask.Response(str(error), 404, mimetype="text/plain")

    app.server.add_url_rule("/csv/<any(requests, steps, server):table>", view_func=download)
