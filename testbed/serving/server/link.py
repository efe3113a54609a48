"""The front end's hold on the core's process."""

import asyncio
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

import msgspec
import zmq

from testbed.config.units import NS_PER_MS
from testbed.errors import InputError, PolicyError
from testbed.serving.server.core import ServedEngine, run_core
from testbed.serving.server.messages import Failed, FromCore, Ready, Report, ToCore

# A last word is still on its way when the process has ended.
_LAST_WORD_MS = 100
_OLD_NS = 50 * NS_PER_MS


class CoreLink:
    """Entering it starts the process, and leaving it ends that. Nothing here ever waits for a step."""

    def __init__(self, make_engine: Callable[[], ServedEngine]) -> None:
        self._make_engine = make_engine
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(FromCore).decode

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # Only this user can enter the folder, and it goes once the sockets are joined.
            self._folder = tempfile.TemporaryDirectory(prefix="testbed-")
            addresses = [f"ipc://{self._folder.name}/{name}" for name in ("in", "out")]
            stack.enter_context(self._folder)
            context = stack.enter_context(zmq.Context())
            self._orders, self._reports = (stack.enter_context(context.socket(own)) for own in (zmq.PUSH, zmq.PULL))
            for socket, address in zip((self._orders, self._reports), addresses, strict=True):
                socket.hwm = socket.linger = 0
                try:
                    socket.bind(address)
                except zmq.ZMQError as error:
                    raise InputError(f"Cannot make a socket in {self._folder.name}: {error}. Change TMPDIR.") from None
            self.process = multiprocessing.get_context("spawn").Process(
                target=run_core, args=(self._make_engine, *addresses), name="engine core"
            )
            self.process.start()
            stack.callback(self.process.join)
            stack.callback(self.process.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wait_until_ready(self) -> Ready:
        """Raises what kept the engine from starting."""
        poller = zmq.Poller()
        for source in (self._reports, self.process.sentinel):
            poller.register(source, zmq.POLLIN)
        poller.poll()
        message = self._decode(self._reports.recv()) if self._reports.poll(_LAST_WORD_MS) else self._death()
        if isinstance(message, Failed):
            raise (InputError if message.bad_input else PolicyError)(message.message)
        assert isinstance(message, Ready)
        self._orders.poll(flags=zmq.POLLOUT)
        self._folder.cleanup()
        return message

    def listen(self, hear: Callable[[FromCore], None]) -> None:
        """From now on the running loop hands over each message, and a `Failed` when the process ends."""
        loop = asyncio.get_running_loop()

        def drain() -> None:
            """The descriptor signals only changes. A fresh report is written out before the next is read."""
            while self._reports.get(zmq.EVENTS) == zmq.POLLIN:
                hear(message := self._decode(self._reports.recv()))
                if not isinstance(message, Report) or time.monotonic_ns() - message.time_ns < _OLD_NS:
                    loop.call_soon(drain)
                    return

        def mourn() -> None:
            loop.remove_reader(self.process.sentinel)
            while self._reports.poll(_LAST_WORD_MS):
                hear(self._decode(self._reports.recv()))
            hear(self._death())

        loop.add_reader(self._reports.fileno(), drain)
        loop.add_reader(self.process.sentinel, mourn)
        drain()

    def send(self, message: ToCore) -> None:
        """It is dropped if the core has gone, which `listen` reports."""
        with suppress(zmq.Again):
            self._orders.send(self._encode(message), zmq.NOBLOCK)

    def _death(self) -> Failed:
        self.process.join()
        code = self.process.exitcode or 0
        return Failed(f"its process ended with {'signal' if code < 0 else 'status'} {abs(code)}.", False)
