"""HTTP to one server. It follows no redirect and uses no proxy, so the key goes nowhere else."""

import asyncio
import time
from typing import Any, Self

import aiohttp
import msgspec

from testbed.results.records import BROKEN, SERVER_ERROR
from testbed.serving.remote.exchange import Exchange
from testbed.serving.remote.streams import Streams

PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}
_MAX_PAGE_BYTES = 8 << 20
_LONGEST_FAULT = 300


def split_url(url: str) -> tuple[str, str | None]:
    """The server's root, and the endpoint if the URL ends in one."""
    for endpoint, path in PATHS.items():
        if url.endswith(path):
            return url.removesuffix(path), endpoint
    return url.removesuffix("/v1"), None


class Connection:
    """Use it with `async with`."""

    def __init__(self, root: str, endpoint: str, key: str | None) -> None:
        self.root, self.endpoint, self.key = root, endpoint, key

    async def __aenter__(self) -> Self:
        # Compressed, a stream would come in bursts.
        headers = {"Content-Type": "application/json", "Accept": "*/*", "Accept-Encoding": "identity"}
        headers |= {"User-Agent": "testbed"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        self._streams = Streams(self.root + PATHS[self.endpoint], headers)
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(), headers=headers, cookie_jar=aiohttp.DummyCookieJar()
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._streams.close()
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
            await self._streams.post(msgspec.json.encode(body), exchange)
        except OSError as error:
            if exchange.fault:
                exchange.end(BROKEN, str(error) or type(error).__name__)
        except ValueError as error:
            exchange.end(SERVER_ERROR, str(error))
        finally:
            exchange.ended_ns, exchange.fault = time.perf_counter_ns(), self.without_key(exchange.fault)

    def without_key(self, text: str) -> str:
        """A server may quote the key in its error."""
        return (text.replace(self.key, "[key]") if self.key else text)[:_LONGEST_FAULT].rstrip(".")


async def _body(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < _MAX_PAGE_BYTES and (part := await response.content.readany()):
        body += part
    return body
