"""A small HTTP/1.1 client for streamed responses. A chunk is timed and parsed in the callback that receives it.

aiohttp is not used here because it wakes a task for each chunk, which takes about 1.6 times the CPU per chunk.
A step's chunks come in one burst, and a request that falls due meanwhile waits until all of them have been read.
"""

import asyncio
import ssl
import time
from collections.abc import Mapping
from typing import Any

import httptools
from yarl import URL

from testbed.results.records import QUEUE_FULL, REFUSED, SERVER_ERROR
from testbed.serving.remote.events import EventParser
from testbed.serving.remote.exchange import Exchange, error_message

# Uvicorn closes an idle connection after 5 s.
_KEEP_ALIVE_S = 2
_MAX_ERROR_BYTES = 1 << 20


class Streams:
    """Posts to one URL, over as many sockets as there are open requests."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        self._url = place = URL(url)
        fields = {"Host": place.host_port_subcomponent, **headers, "Content-Length": ""}
        self._head = "\r\n".join(
            [f"POST {place.raw_path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items())]
        ).encode()
        self._tls = ssl.create_default_context() if place.scheme == "https" else None
        self.open: set[_Socket] = set()
        self.idle: dict[_Socket, None] = {}

    async def post(self, body: bytes, exchange: Exchange) -> None:
        """Raises `OSError` if no socket can be opened or it breaks, and `ValueError` for what is no such stream."""
        while True:
            if reused := bool(self.idle):
                socket, _ = self.idle.popitem()
            else:
                _, socket = await asyncio.get_running_loop().create_connection(
                    lambda: _Socket(self), self._url.raw_host or "", self._url.port or 0, ssl=self._tls
                )
            try:
                return await socket.ask(b"%s%d\r\n\r\n%s" % (self._head, len(body), body), exchange)
            except BaseException as error:
                socket.close()
                # Some servers close a connection after a stream without saying so.
                if not (reused and isinstance(error, OSError) and not exchange.status):
                    raise

    def close(self) -> None:
        for socket in list(self.open):
            socket.close()


class _Socket(asyncio.Protocol):
    """The methods that begin with `on_` are called by the parser."""

    def __init__(self, owner: Streams) -> None:
        self._owner, self._loop = owner, asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._expiry: asyncio.TimerHandle | None = None
        self._done: asyncio.Future[None] | None = None

    def ask(self, request: bytes, exchange: Exchange) -> asyncio.Future[None]:
        if self._expiry:
            self._expiry.cancel()
        if self._transport.is_closing():
            raise ConnectionError("the server closed the connection")
        self._exchange, self._done = exchange, self._loop.create_future()
        self._events, self._count, self._error = EventParser(), 0, b""
        self._reason, self._headers = b"", dict[bytes, bytes]()
        self._transport.write(request)
        return self._done

    def close(self) -> None:
        self._owner.open.discard(self)
        self._owner.idle.pop(self, None)
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._owner.open.add(self)

    def data_received(self, data: bytes) -> None:
        self._now_ns = time.perf_counter_ns()
        if self._done is None or self in self._owner.idle:
            self.close()
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._end(error.__context__)
            self.close()
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._end(ConnectionError(f"the answer is not valid HTTP: {error}"))
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.close()
        if self._done and not self._done.done() and self._exchange.status:
            self._conclude()
        self._end(ConnectionError(str(error or "the server closed the connection")))
        # The parser refers to this, so they would otherwise wait for the garbage collector.
        del self._parser

    def on_status(self, reason: bytes) -> None:
        self._reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.lower()

    def on_headers_complete(self) -> None:
        self._exchange.status = self._parser.get_status_code()
        if self._exchange.status == 200 and self._headers.get(b"content-encoding", b"identity") != b"identity":
            raise ValueError("it compresses the stream, although it was asked not to")

    def on_body(self, received: bytes) -> None:
        if self._done is None or self._done.done():
            return
        if self._exchange.status != 200:
            self._error += received
            if len(self._error) > _MAX_ERROR_BYTES:
                self._conclude()
            return
        for kind, data in self._events.feed(received):
            self._count += 1
            if self._exchange.take(kind, data, self._now_ns):
                self._end()
                return

    def on_message_complete(self) -> None:
        if self._exchange.status < 200:
            return
        if self._done and not self._done.done():
            self._conclude()
        if self._parser.should_keep_alive() and self in self._owner.open:
            self._owner.idle[self] = None
        else:
            self.close()

    def _conclude(self) -> None:
        exchange, kind = self._exchange, self._headers.get(b"content-type", b"no type").partition(b";")[0].strip()
        if (status := exchange.status) != 200:
            ending = QUEUE_FULL if status == 429 else REFUSED if 400 <= status < 500 else SERVER_ERROR
            exchange.end(ending, f"status {status}: {error_message(self._error or self._reason)}")
        elif not self._count and kind != b"text/event-stream":
            exchange.end(SERVER_ERROR, f"it answers with {error_message(kind)}, and not with an event stream")
        self._end()

    def _end(self, error: BaseException | None = None) -> None:
        if self._done is None or self._done.done():
            return
        if error:
            self._done.set_exception(error)
        else:
            self._done.set_result(None)
            self._expiry = self._loop.call_later(_KEEP_ALIVE_S, self.close)
