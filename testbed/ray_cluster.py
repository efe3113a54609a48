"""Attaches to a Ray cluster that is already up. None is ever started."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from testbed.errors import InputError, MissingExtraError

_CONNECT_TIMEOUT_S = 5


@contextmanager
def attached(address: str) -> Iterator[None]:
    """Connects this process to the cluster at `address` for the block, unless it is connected. Raises `InputError`."""
    if not find_spec("ray"):
        raise MissingExtraError("--ray-address needs Ray. Install it with: pip install 'llm-testbed[ray]'")
    if address != "auto":
        _check_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address=address, log_to_driver=False, logging_level="error")
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"--ray-address {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Raises `InputError` at once for an address that Ray itself would keep trying for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isascii() and port.isdigit()):
        raise InputError(f"--ray-address {address}: write HOST:PORT, ray://HOST:PORT or auto. No cluster is started.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError, UnicodeError) as error:
        raise InputError(f"--ray-address {address}: no cluster answers there: {error}.") from None
