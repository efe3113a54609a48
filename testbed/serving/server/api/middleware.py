"""What every request passes before its route: checks of its origin, key and size, and the HTTP metrics."""

import hmac
import time
from collections.abc import Awaitable, Collection

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from testbed.serving.origins import foreign_request_error
from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.api.responses import json_response
from testbed.serving.server.metrics import Metrics

MAX_BODY_BYTES = 8 << 20
# Probes and scrapers carry no key. These neither compute nor change anything, and are not counted.
_OPEN_PATHS = ("/health", "/metrics")


class LoopbackGuard:
    """Refuses a foreign `Host` or `Origin`, on every route. `names` is from `loopback_names`."""

    def __init__(self, app: ASGIApp, names: frozenset[str] | None) -> None:
        self._app = app
        self._names = names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if error := foreign_request_error(self._names, headers.get("host"), headers.get("origin")):
                await json_response(ApiError(403, error).body(), 403)(scope, receive, send)
                return
        await self._app(scope, receive, send)


class AuthMiddleware:
    """Checks the API key, and counts each request in the metrics. `paths` are those of the routes."""

    def __init__(self, app: ASGIApp, key: str | None, paths: Collection[str], metrics: Metrics) -> None:
        self._app = app
        self._key = (key or "").encode()
        self._paths = paths
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            await self._app(scope, receive, send)
            return
        start_s = time.monotonic()
        status = 500

        def send_and_note_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            if self._is_authorized(scope):
                await self._app(scope, receive, send_and_note_status)
            else:
                error = ApiError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
                response = json_response(error.body(), 401, {"WWW-Authenticate": "Bearer"})
                await response(scope, receive, send_and_note_status)
        finally:
            # If a client could choose the labels, their number would have no bound.
            handler = scope["path"] if scope["path"] in self._paths else "none"
            method = scope["method"] if scope["method"] in ("GET", "POST") else "other"
            self._metrics.observe_http(handler, method, status, time.monotonic() - start_s)

    def _is_authorized(self, scope: Scope) -> bool:
        if not self._key:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._key)


async def read_body(request: Request) -> bytes:
    """Returns a request's body. Raises `ApiError` as soon as it is known to be too large."""
    too_large = ApiError(413, f"A request's body can have {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(499, "The client has gone.") from None
    return bytes(body)
