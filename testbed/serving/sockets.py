"""Listening, and room for many connections."""

import resource
import socket
from contextlib import suppress

from testbed.errors import InputError


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """The socket and its URL. Raises `InputError`."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --port or --host.") from error
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files is less than the requests that one GPU runs at once."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65_536 if hard < 0 else hard), hard))
