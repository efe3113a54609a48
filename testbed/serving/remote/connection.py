"""HTTP to one server. It follows no redirect and uses no proxy, so the key goes nowhere else."""

import asyncio
import time
from types import SimpleNamespace
from typing import Any, Self

import aiohttp
import msgspec

from testbed.results.records import BROKEN, QUEUE_FULL, REFUSED, SERVER_ERROR
from testbed.serving.remote.events import EventParser
from testbed.serving.remote.exchange import Exchange, error_message

PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
# Uvicorn closes an idle connection after 5 s.
_KEEP_ALIVE_S = 2
_MOST_PAGE_BYTES = 8 << 20
_LONGEST_FAULT = 300


def split_url(url: str) -> tuple[str, str | None]:
    """The server's root, and the endpoint if the URL ends in one."""
    for endpoint, path in PATHS.items():
        if url.endswith(path):
            return url.removesuffix(path), endpoint
    return url.removesuffix("/v1"), None


class Connection:
    """Use it with `async with`. It opens as many sockets as there are requests."""

    def __init__(self, root: str, endpoint: str, key: str | None) -> None:
        self.root, self.endpoint, self._key = root, endpoint, key

    async def __aenter__(self) -> Self:
        trace = aiohttp.TraceConfig()
        trace.on_connection_reuseconn.append(_note_reuse)
        # Compressed, a stream would come in bursts.
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(),
            headers=headers | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[trace],
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def page(self, path: str, timeout_s: float) -> tuple[int, bytes]:
        """The status and the body, or 0 and why there was no answer."""
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.get(self.root + path, allow_redirects=False) as response,
            ):
                return response.status, await _body(response)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return 0, (str(error) or f"no answer in {timeout_s:g} s").encode()

    async def ask(self, body: dict[str, Any], exchange: Exchange) -> None:
        """Fills in the exchange, however it goes."""
        try:
            async with await self._post(msgspec.json.encode(body)) as response:
                await self._read(response, exchange)
        except (aiohttp.ClientError, OSError) as error:
            if exchange.fault:
                exchange.end(BROKEN, str(error) or type(error).__name__)
        except ValueError as error:
            exchange.end(SERVER_ERROR, str(error))
        finally:
            exchange.ended_ns, exchange.fault = time.perf_counter_ns(), self.without_key(exchange.fault)

    def without_key(self, text: str) -> str:
        """A server may quote the key in its error."""
        return (text.replace(self._key, "[key]") if self._key else text)[:_LONGEST_FAULT].rstrip(".")

    async def _post(self, data: bytes) -> aiohttp.ClientResponse:
        while True:
            attempt = {"reused": False}
            try:
                return await self._session.post(
                    self.root + PATHS[self.endpoint], data=data, allow_redirects=False, trace_request_ctx=attempt
                )
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
                # Some servers close a connection after a stream without saying so.
                if not attempt["reused"]:
                    raise

    async def _read(self, response: aiohttp.ClientResponse, exchange: Exchange) -> None:
        status = exchange.status = response.status
        if status != 200:
            ending = QUEUE_FULL if status == 429 else REFUSED if 400 <= status < 500 else SERVER_ERROR
            exchange.end(ending, f"status {status}: {error_message(await _body(response)) or response.reason}")
            return
        parser, events = EventParser(), 0
        async for received in response.content.iter_any():
            now_ns = time.perf_counter_ns()
            for event in parser.feed(received):
                events += 1
                if exchange.take(*event, now_ns):
                    return
        if not events and response.content_type != "text/event-stream":
            exchange.end(SERVER_ERROR, f"it answers with {response.content_type}, and not with an event stream")


async def _note_reuse(_: object, context: SimpleNamespace, __: object) -> None:
    if context.trace_request_ctx:
        context.trace_request_ctx["reused"] = True


async def _body(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MOST_PAGE_BYTES and (part := await response.content.readany()):
        body += part
    return body
