"""Serves the dashboard."""

import logging
from pathlib import Path

import flask
from werkzeug.serving import make_server

from testbed.dashboards.app import make_app
from testbed.dashboards.jobs import Jobs
from testbed.serving.origins import foreign_request_error, loopback_names
from testbed.serving.sockets import listen


def serve(folder: Path, host: str, port: int) -> None:
    """Until it is interrupted, which also ends its simulations."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    listener, url = listen(host, port)
    address, port = listener.getsockname()[:2]
    app = make_app(folder, jobs := Jobs()).server
    names = loopback_names(address, host)
    app.before_request(lambda: _refuse_foreign(names))
    with listener:
        server = make_server(host, port, app, threaded=True, fd=listener.fileno())
        print(f"Dashboard at {url} (Ctrl-C stops it)", flush=True)
        try:
            server.serve_forever()
        finally:
            jobs.cancel(*jobs)


def _refuse_foreign(names: frozenset[str] | None) -> tuple[str, int] | None:
    headers = flask.request.headers
    error = foreign_request_error(names, headers.get("Host"), headers.get("Origin"))
    return (error, 403) if error else None
