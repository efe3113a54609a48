"""The Dash app. The URL holds the whole view, so each page is drawn from it and the stored runs alone."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import flask
from dash import ALL, ClientsideFunction, Dash, Input, Output, State, ctx, dcc, html, no_update

from testbed.dashboards import form, ui
from testbed.dashboards.jobs import WhatIfJobs
from testbed.dashboards.pages import compare, curves, run, tuning, what_if
from testbed.dashboards.run_index import Contents, RunIndex
from testbed.dashboards.spreadsheet import table_csv
from testbed.dashboards.ui import Component
from testbed.dashboards.view import View, url
from testbed.errors import InputError
from testbed.results.storage.store import read_table

_URL_INPUTS = (Input("url", "pathname"), Input("url", "search"))


class DashboardPage(NamedTuple):
    """One page of the dashboard."""

    title: str
    draw: Callable[[Contents, View], list[Component]]
    # Draws the live part below, and says whether to do so again after `poll_ms`.
    poll: Callable[[RunIndex, View], tuple[list[Component], bool]] = lambda *_: ([], False)
    poll_ms: int = 2000


def make_app(folder: Path, jobs: WhatIfJobs | None = None) -> Dash:
    """Builds the dashboard of the runs and studies below a folder."""
    if jobs is None:
        jobs = WhatIfJobs()
    run_index = RunIndex(folder)
    threading.Thread(target=_warm_up, args=[run_index], daemon=True).start()
    # By their paths.
    pages = {
        "": DashboardPage("Curves", curves.draw),
        "run": DashboardPage("Run", run.draw),
        "compare": DashboardPage("Compare", compare.draw),
        "tuning": DashboardPage("Tuning", tuning.draw, tuning.poll),
        "what-if": DashboardPage("What if", what_if.draw, partial(what_if.poll, jobs), poll_ms=400),
    }
    app = Dash(__name__, title="testbed", update_title="", assets_folder=str(Path(__file__).parent / "assets"))
    app.layout = _layout(folder)
    _add_drawing(app, pages, run_index)
    _add_polling(app, pages, run_index)
    _add_navigation(app)
    _add_actions(app, folder, jobs)
    _add_downloads(app, run_index)
    return app


def _warm_up(run_index: RunIndex) -> None:
    """Does what the first page would otherwise wait for. Arrow and Dash both import pandas on first use."""
    import_module("pandas")
    run_index.contents()


def _layout(folder: Path) -> list[Component]:
    folder_text = str(folder).encode(errors="replace").decode()
    return [
        dcc.Location("url", refresh="callback-nav"),
        dcc.Interval(id="tick", disabled=True),
        html.Header([html.Strong("testbed"), html.Nav(id="menu"), html.Span(folder_text)]),
        html.Main([html.Div(id="page"), html.Div(id="form-error"), html.Div(id="live")]),
        # With a figure in it from the start, the browser loads Plotly while the page is being worked out.
        html.Div(dcc.Graph(), hidden=True),
    ]


def _add_drawing(app: Dash, pages: Mapping[str, DashboardPage], run_index: RunIndex) -> None:
    """Draws the page and the menu whenever the URL changes."""

    @app.callback(
        Output("page", "children"),
        Output("menu", "children"),
        Output("form-error", "children"),
        *_URL_INPUTS,
        State({"form_of": ALL}, "id"),
    )
    def draw(path: str | None, query: str | None, forms: list[dict[str, str]]) -> tuple[Any, Any, None]:
        view = View.from_url(path, query)
        # The form keeps what was typed for as long as only its chart changes.
        if view.page == "what-if" and {"form_of": view.params.get("job")} in forms:
            return no_update, no_update, None
        menu = [
            dcc.Link(page.title, url(name), className="here" if name == view.page else "")
            for name, page in pages.items()
        ]
        if view.page not in pages:
            return ui.notices([f"There is no page called {view.page}."]), menu, None
        try:
            return pages[view.page].draw(run_index.contents(), view), menu, None
        except InputError as error:
            return ui.notices([str(error)]), menu, None


def _add_polling(app: Dash, pages: Mapping[str, DashboardPage], run_index: RunIndex) -> None:
    """Draws a page's live part when the URL changes, and again for as long as the page asks."""

    @app.callback(
        Output("live", "children"),
        Output("tick", "disabled"),
        Output("tick", "interval"),
        *_URL_INPUTS,
        Input("tick", "n_intervals"),
    )
    def poll(path: str | None, query: str | None, _: int) -> tuple[list[Component], bool, int]:
        view = View.from_url(path, query)
        page = pages.get(view.page, pages[""])
        try:
            components, may_change = page.poll(run_index, view)
        except InputError as error:
            return ui.notices([str(error)]), True, page.poll_ms
        return components, not may_change, page.poll_ms


def _add_navigation(app: Dash) -> None:
    """Turns controls and clicks into new URLs, with the functions in `assets/view.js`."""
    inputs = {
        "changeParams": Input({"param": ALL, "was": ALL}, "value"),
        "turnPage": Input({"turn_to": ALL}, "n_clicks"),
        "openPoint": Input({"graph": ALL, "leads_to": ALL}, "clickData"),
    }
    for name, source in inputs.items():
        to_url = Output("url", "href", allow_duplicate=True)
        app.clientside_callback(ClientsideFunction("view", name), to_url, source, prevent_initial_call=True)


def _add_actions(app: Dash, folder: Path, jobs: WhatIfJobs) -> None:
    """Makes the buttons start and cancel simulations."""

    @app.callback(
        Output("url", "href", allow_duplicate=True),
        Output("form-error", "children", allow_duplicate=True),
        Input({"action": ALL}, "n_clicks"),
        State({"setting": ALL}, "value"),
        State("url", "search"),
        prevent_initial_call=True,
    )
    def on_click(_: list[int | None], field_values: list[Any], query: str | None) -> tuple[Any, Any]:
        # A button that has just been drawn also calls this.
        if not any(trigger["value"] for trigger in ctx.triggered):
            return no_update, no_update
        shown_job = View.from_url("", query).params.get("job") or jobs.newest_running()
        if ctx.triggered_id["action"] == "cancel":
            jobs.cancel(shown_job)
            return no_update, None
        names = [state["id"]["setting"] for state in ctx.states_list[0]]
        submitted = dict(zip(names, field_values, strict=True))
        try:
            # The button of an empty dashboard has no form.
            values = form.validate(submitted or form.INITIAL_VALUES)
            jobs.cancel(shown_job)
            job = jobs.start(values, folder)
        except InputError as error:
            return no_update, ui.notices([str(error)])
        return url("what-if", **values, job=job.name), None


def _add_downloads(app: Dash, run_index: RunIndex) -> None:
    """Serves a run's tables as CSV."""

    def download(table: str) -> flask.Response:
        try:
            entry = run_index.contents().run(flask.request.args.get("id", ""))
            return flask.Response(table_csv(read_table(entry.run, table)), mimetype="text/csv")
        except InputError as error:
            return flask.Response(str(error), 404, mimetype="text/plain")

    app.server.add_url_rule("/csv/<any(requests, steps, server):table>", view_func=download)
