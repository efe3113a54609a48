"""Sends a workload to a server. A timer sends each request, so none waits for an answer unless the load says so."""

import asyncio
import gc
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import uvloop

from testbed.config.units import NS_PER_MS, NS_PER_S
from testbed.policy.request import Request
from testbed.results.records import ABORTED, INTERRUPTED, TIMED_OUT
from testbed.serving.remote.connection import Connection
from testbed.serving.remote.exchange import Exchange
from testbed.serving.remote.gauges import Gauges
from testbed.serving.remote.prompter import Prompter
from testbed.serving.remote.server import RemoteServer
from testbed.workload.client import Client

Result = TypeVar("Result")
# Even a small garbage collection takes some milliseconds, so none starts this close to a request.
_QUIET_NS = 8 * NS_PER_MS


def run_in_thread(work: Coroutine[Any, Any, Result]) -> Result:
    """On a loop of its own, since a notebook has one running. Ctrl-C cancels the work, which may still return."""
    loop, begun = uvloop.new_event_loop(), threading.Event()
    task = loop.create_task(work)
    loop.call_soon(begun.set)
    # A full collection over all that is imported would make requests late.
    gc.freeze()
    restore_collector = gc.enable if gc.isenabled() else gc.disable
    try:
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(loop.run_until_complete, task)
            try:
                wait([result])
            except BaseException:
                begun.wait()
                loop.call_soon_threadsafe(task.cancel)
                wait([result])
                if task.cancelled():
                    raise
            return result.result()
    finally:
        gc.unfreeze()
        restore_collector()
        if not loop.is_running():
            loop.close()


class RemoteLoad:
    def __init__(self, connection: Connection, server: RemoteServer, client: Client, timeout_ns: int) -> None:
        self._connection, self._client, self._timeout_ns = connection, client, timeout_ns
        self._prompter = Prompter(server, client.workload)
        self._timer: asyncio.TimerHandle | None = None
        self._open: set[asyncio.Task[None]] = set()
        self.gauges = Gauges(connection)
        # By their rows.
        self.exchanges: dict[int, Exchange] = {}
        self.interrupted = False
        self.origin_ns = 0

    async def run(self, progress: Callable[[int], None] | None = None) -> None:
        """If it is cancelled, it ends the open requests and returns."""
        self._progress, self._loop = progress, asyncio.get_running_loop()
        self._done: asyncio.Future[None] = self._loop.create_future()
        async with self._connection:
            await self.gauges.sample()
            sampling = asyncio.create_task(self.gauges.keep_sampling())
            self.origin_ns = time.perf_counter_ns()
            self._dispatch()
            try:
                await self._done
            except asyncio.CancelledError:
                self.interrupted = True
                if not self.exchanges:
                    raise
            finally:
                for each in (self._timer, sampling, *self._open):
                    if each:
                        each.cancel()
                await asyncio.wait([sampling, *self._open])
            if self.gauges.samples and not self.interrupted:
                await self.gauges.sample()

    def _dispatch(self) -> None:
        """Sends whatever is due, and sets the timer for the next."""
        if self._timer:
            self._timer.cancel()
        while not self._done.done():
            if (send_ns := self._client.next_send_ns()) is None:
                gc.enable()
                if not self._open:
                    self._done.set_result(None)
                return
            if (early_ns := self.origin_ns + send_ns - time.perf_counter_ns()) > 0:
                (gc.disable if early_ns < _QUIET_NS + NS_PER_MS else gc.enable)()
                # The loop counts whole milliseconds, and spins through what is left.
                wait_ns = early_ns - _QUIET_NS * gc.isenabled()
                self._timer = self._loop.call_later(round(wait_ns / NS_PER_MS) / 1000, self._dispatch)
                return
            self._open.add(task := self._loop.create_task(self._send(self._client.send(send_ns))))
            task.add_done_callback(self._ended)

    async def _send(self, index: int) -> None:
        workload, body = self._client.workload, self._prompter.body(index)
        exchange = self.exchanges[index] = Exchange(time.perf_counter_ns())
        aborts = 0 <= (abort_ns := workload.abort_delay_ns(index)) < self._timeout_ns
        try:
            async with asyncio.timeout((abort_ns if aborts else self._timeout_ns) / NS_PER_S):
                await self._connection.ask(body, exchange)
        except (TimeoutError, asyncio.CancelledError):
            if exchange.fault:
                exchange.end(INTERRUPTED if self._done.done() else ABORTED if aborts else TIMED_OUT)
        self._prompter.answered(index, exchange)
        request = Request(index, 1, 1)
        request.arrival_ns, request.finish_ns = exchange.sent_ns, exchange.ended_ns
        request.first_admitted_ns = next(iter(exchange.token_times_ns()), exchange.ended_ns)
        self._client.finished(request, exchange.ended_ns - self.origin_ns)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._open.remove(task)
        if self._done.done():
            return
        if error := task.exception():
            self._done.set_exception(error)
        elif self._progress:
            self._progress(self._client.sent - len(self._open))
        self._dispatch()
