"""Serves the dashboard."""

import ipaddress
import logging
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import flask
from werkzeug.serving import make_server

from testbed.dashboards.app import make_app
from testbed.dashboards.jobs import Jobs
from testbed.errors import InputError


def serve(folder: Path, host: str, port: int) -> None:
    """Until it is interrupted, which also ends its simulations."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --port or --host.") from error
    address, port = listener.getsockname()[:2]
    app = make_app(folder, jobs := Jobs()).server
    if ipaddress.ip_address(address).is_loopback:
        app.before_request(lambda: _refuse_other_names({"localhost", "127.0.0.1", "::1", address, host.lower()}))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with listener:
        server = make_server(host, port, app, threaded=True, fd=listener.fileno())
        print(f"Dashboard at http://{f'[{host}]' if ':' in host else host}:{port} (Ctrl-C stops it)", flush=True)
        try:
            server.serve_forever()
        finally:
            jobs.cancel(*jobs)


def _refuse_other_names(ours: set[str]) -> tuple[str, int] | None:
    """A web site can point its own name at this machine, and would then be let to read our pages."""
    if urlsplit(f"//{flask.request.host}").hostname in ours:
        return None
    return "This dashboard answers only to localhost. For any other name, start it with --host.", 403
