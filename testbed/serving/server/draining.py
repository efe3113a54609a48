"""Uvicorn, with an orderly end for the requests that are still open when time runs out."""

import asyncio
import math
import signal
import socket

import uvicorn
from fastapi import FastAPI

from testbed.serving.server.api.errors import ApiError
from testbed.serving.server.engine.async_llm import AsyncLLM

# Clients keep an idle connection for less, so they never reuse one that is just being closed.
_KEEP_ALIVE_S = 75
# Time to send errors to the requests that are still open after the drain.
_ERROR_WRITE_S = 2


class DrainingServer(uvicorn.Server):
    """Lets open requests finish for `drain_s` after a signal, and then fails them with status 503."""

    def __init__(self, app: FastAPI, async_llm: AsyncLLM, drain_s: float) -> None:
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=math.ceil(drain_s) + _ERROR_WRITE_S,
        )
        super().__init__(config)
        self._async_llm = async_llm
        self._drain_s = drain_s
        # Uvicorn raises a signal again once it has drained, which would otherwise end the process by that signal.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: setattr(self, "should_exit", True))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        error = ApiError(503, "The server is shutting down, and --shutdown-timeout has run out.")
        asyncio.get_running_loop().call_later(self._drain_s, self._async_llm.fail_all, error)
        await super().shutdown(sockets)
