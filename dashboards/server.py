"""Serves the dashboard."""

import ipaddress
import logging
import signal
from pathlib import Path
from urllib.parse import urlsplit

import flask
from werkzeug.serving import make_server

from testbed.dashboards.app import make_app
from testbed.dashboards.jobs import Jobs
from testbed.serving.sockets import listen


def serve(folder: Path, host: str, port: int) -> None:
    """Until it is interrupted, which also ends its simulations."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    listener, url = listen(host, port)
    address, port = listener.getsockname()[:2]
    app = make_app(folder, jobs := Jobs()).server
    if ipaddress.ip_address(address).is_loopback:
        app.before_request(lambda: _refuse_other_names({"localhost", "127.0.0.1", "::1", address, host.lower()}))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener:
        server = make_server(host, port, app, threaded=True, fd=listener.fileno())
        print(f"Dashboard at {url} (Ctrl-C stops it)", flush=True)
        try:
            server.serve_forever()
        finally:
            jobs.cancel(*jobs)


def _refuse_other_names(ours: set[str]) -> tuple[str, int] | None:
    """A web site can point its own name at this machine, and would then be let to read our pages."""
    if urlsplit(f"//{flask.request.host}").hostname in ours:
        return None
    return "This dashboard answers only to localhost. For any other name, start it with --host.", 403
