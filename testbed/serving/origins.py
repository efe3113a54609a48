"""Keeps web pages away from a server on loopback. The API server and the dashboard share this rule."""

import ipaddress
from urllib.parse import urlsplit


def loopback_names(address: str, host: str) -> frozenset[str] | None:
    """Returns the names of a server that `--host` bound to `address`, or None if that is not loopback."""
    if not ipaddress.ip_address(address).is_loopback:
        return None
    return frozenset({"localhost", "127.0.0.1", "::1", address, host.lower()})


def foreign_request_error(names: frozenset[str] | None, host: str | None, origin: str | None) -> str | None:
    """Returns why a request with these `Host` and `Origin` headers is refused, or None if it is allowed.

    Any page can make a browser send a request to loopback, which `Origin` gives away. A site that points its own
    name at this machine could read the answer too, which `Host` gives away.
    """
    if names is None:
        return None
    host_name, port = _name_and_port(f"//{host or 'localhost'}")
    if host_name not in names:
        return "This server answers only to localhost. For any other Host, start it with --host."
    if origin is not None:
        origin_name, origin_port = _name_and_port(origin)
        if origin_name not in names or origin_port != port:
            return "This server is on loopback, and refuses requests from a web page of another Origin."
    return None


def _name_and_port(url: str) -> tuple[str | None, int | None]:
    try:
        parts = urlsplit(url)
        return parts.hostname, parts.port
    except ValueError:
        return None, None
