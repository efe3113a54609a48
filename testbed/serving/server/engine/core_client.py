"""The front end's hold on a core's process."""

import asyncio
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import cloudpickle
import msgspec
import zmq

from testbed.config.units import NS_PER_MS
from testbed.errors import InputError
from testbed.serving.processes import python_command, python_environment
from testbed.serving.scratch import scratch_folder
from testbed.serving.server.engine.interface import ServedEngine
from testbed.serving.server.engine.messages import (
    EngineCoreFailed,
    EngineCoreOutputs,
    EngineCoreReady,
    FromCore,
    ToCore,
)

# A last word is still on its way when the process has ended.
_IN_TRANSIT_MS = 100
_CONNECTING_MS = 5000
_OLD_NS = 50 * NS_PER_MS
# While it catches up with old reports, streams are still written this often.
_MAX_DRAIN_NS = 20 * NS_PER_MS


class EngineCoreClient:
    """Making it starts the process. Nothing here ever waits for a step.

    `on_message` gets each message, and an `EngineCoreFailed` when the process ends. Nothing follows the first
    `EngineCoreFailed`, or `close`.
    """

    def __init__(self, make_engine: Callable[[], ServedEngine], on_message: Callable[[FromCore], None]) -> None:
        self._hear, self._closed = on_message, False
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(FromCore).decode
        with ExitStack() as stack:
            # Only this user can enter the folder, and it goes once the sockets are joined.
            self._until_connected = stack.enter_context(ExitStack())
            folder = self._until_connected.enter_context(scratch_folder("ipc"))
            addresses = [f"ipc://{folder}/{name}" for name in ("in", "out")]
            context = stack.enter_context(zmq.Context())
            self._orders, self.reports = (stack.enter_context(context.socket(own)) for own in (zmq.PUSH, zmq.PULL))
            for socket, address in zip((self._orders, self.reports), addresses, strict=True):
                socket.hwm = socket.linger = 0
                try:
                    socket.bind(address)
                except zmq.ZMQError as error:
                    raise InputError(f"Cannot make a socket in {folder}: {error}. Change TMPDIR.") from None
            # Readable once the process has ended. Its input, which tells it what to run, closes when we have.
            self.sentinel, theirs = os.pipe()
            stack.callback(os.close, self.sentinel)
            command = [*python_command("testbed.serving.server.engine.core"), *addresses]
            options = {"pass_fds": [theirs], "env": python_environment()}
            self.process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=2, **options)  # type: ignore[call-overload]
            os.close(theirs)
            stack.enter_context(self.process)
            stack.callback(self.process.kill)
            with suppress(BrokenPipeError), open(self.process.stdin.fileno(), "wb", closefd=False) as job:
                cloudpickle.dump(make_engine, job)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._closed = True
        self._stack.close()

    def listen(self) -> None:
        """From now on the running loop does the hearing."""
        loop = asyncio.get_running_loop()

        def drain() -> None:
            """The descriptor signals only changes. A fresh report is written out before the next is read."""
            deadline_ns = time.monotonic_ns() + _MAX_DRAIN_NS
            while message := self.receive():
                now_ns = time.monotonic_ns()
                if (
                    not isinstance(message, EngineCoreOutputs)
                    or now_ns - message.time_ns < _OLD_NS
                    or now_ns > deadline_ns
                ):
                    loop.call_soon(drain)
                    return

        for descriptor, reader in ((self.reports.fileno(), drain), (self.sentinel, self.handle_exit)):
            loop.add_reader(descriptor, reader)
            self._stack.callback(loop.remove_reader, descriptor)
        drain()

    def receive(self) -> FromCore | None:
        """Hands over one message, if there is any."""
        if self._closed or self.reports.get(zmq.EVENTS) != zmq.POLLIN:
            return None
        message: FromCore = self._decode(self.reports.recv())
        if isinstance(message, EngineCoreReady):
            self._orders.poll(_CONNECTING_MS, zmq.POLLOUT)
            self._until_connected.close()
        elif isinstance(message, EngineCoreFailed):
            self.close()
        self._hear(message)
        return message

    def handle_exit(self) -> None:
        """Once `sentinel` is readable."""
        while not self._closed and self.reports.poll(_IN_TRANSIT_MS):
            self.receive()
        if not self._closed:
            code = self.process.wait()
            self.close()
            self._hear(EngineCoreFailed(f"its process ended with {'signal' if code < 0 else 'status'} {abs(code)}."))

    def send(self, message: ToCore) -> None:
        """It is dropped if the core has gone."""
        if not self._closed:
            with suppress(zmq.Again):
                self._orders.send(self._encode(message), zmq.NOBLOCK)
