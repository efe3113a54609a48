"""The dashboard's page and server."""

import logging
import socket
from pathlib import Path
from typing import Any

from dash import Dash, Input, Output, dcc, html
from werkzeug.serving import make_server

from testbed.dashboards.curves import METRICS, THROUGHPUTS, curves_figure, group_runs
from testbed.errors import InputError
from testbed.results.sample import STATISTICS
from testbed.results.store import find_runs

_PAGE = {"fontFamily": "system-ui, sans-serif", "maxWidth": "1200px", "margin": "0 auto", "padding": "0 16px"}
_TOOLS = [["toImage", "zoom2d", "pan2d", "resetScale2d"]]
_FIRST_RUNS = "testbed sim --request-rate 5,10,20,30,40,50 --slo 'p99_e2e<500ms'"


def make_app(folder: Path) -> Dash:
    """The folder is read again on every change of view, so new runs show up."""
    app = Dash(__name__, title="testbed", update_title="")
    app.layout = html.Main(
        [
            html.H2("Latency against throughput"),
            html.Div(
                [
                    _choice("statistic", "Statistic", {name: name for name in STATISTICS}, "p99"),
                    _choice("metric", "Latency", METRICS, "e2e"),
                    _choice("throughput", "Throughput", THROUGHPUTS, "request_throughput"),
                ],
                style={"display": "flex", "gap": "16px"},
            ),
            dcc.Graph(id="curves", style={"height": "68vh"}, config={"displaylogo": False, "modeBarButtons": _TOOLS}),
            html.Div(id="notes"),
        ],
        style=_PAGE,
    )

    @app.callback(
        Output("curves", "figure"),
        Output("notes", "children"),
        Input("metric", "value"),
        Input("statistic", "value"),
        Input("throughput", "value"),
    )
    def draw(metric: str, statistic: str, throughput: str) -> tuple[Any, list[Any]]:
        runs, faults = find_runs(folder)
        notes: list[Any] = [f"No runs in {folder} yet. Make some with ", html.Code(_FIRST_RUNS)]
        if runs:
            notes = [
                f"{len(runs)} runs in {folder.absolute()}. Dashed lines are simulated and solid ones measured. "
                "At a hollow point the backlog kept growing."
            ]
        figure = curves_figure(group_runs(runs), metric, statistic, throughput)
        return figure, [html.P(notes), *(html.P(f"Left out: {fault}") for fault in faults)]

    return app


def _choice(name: str, title: str, options: dict[str, str], value: str) -> html.Div:
    dropdown = dcc.Dropdown(options, value, id=name, clearable=False, searchable=False)
    return html.Div([html.Label(title, htmlFor=name), dropdown], style={"width": "240px"})


def serve(folder: Path, host: str, port: int) -> None:
    """Serves until interrupted."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --port or --host.") from error
    with listener:
        server = make_server(host, port, make_app(folder).server, threaded=True, fd=listener.fileno())
        print(
            f"Dashboard of {folder} at http://{host}:{listener.getsockname()[1]} (Ctrl-C stops it)",
            flush=True,
        )
        server.serve_forever()
