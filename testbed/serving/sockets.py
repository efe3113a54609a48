"""Opens a listening socket, and raises the limit on open connections."""

import resource
import socket
from contextlib import suppress

from testbed.errors import InputError


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """Returns a listening socket and its URL. Raises `InputError`."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --port or --host.") from error
    if is_ipv6:
        host = f"[{host}]"
    return listener, f"http://{host}:{listener.getsockname()[1]}"


def allow_many_connections() -> None:
    """Raises the limit on open files. The usual 1,024 is less than the requests that one GPU runs at once."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A negative limit stands for none.
    wanted = 65_536 if hard < 0 else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
