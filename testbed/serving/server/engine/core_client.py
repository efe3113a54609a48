"""Starts an engine core's process, and exchanges messages with it over ZeroMQ."""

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

# A core's last message may still be on its way when its process has ended.
_IN_TRANSIT_MS = 100
_CONNECT_TIMEOUT_MS = 5000
# Outputs of this age show that the front end has fallen behind.
_STALE_NS = 50 * NS_PER_MS
# While it catches up with stale outputs, streams are still written this often.
_MAX_DRAIN_NS = 20 * NS_PER_MS


class EngineCoreClient:
    """The front end's handle on one core. Making it starts the process. Nothing here ever waits for a step.

    `on_message` gets each message, and an `EngineCoreFailed` when the process ends. Nothing follows the first
    `EngineCoreFailed`, or `close`.
    """

    def __init__(self, make_engine: Callable[[], ServedEngine], on_message: Callable[[FromCore], None]) -> None:
        self._on_message = on_message
        self._closed = False
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(FromCore).decode
        with ExitStack() as stack:
            addresses = self._bind_sockets(stack)
            self._start_process(stack, addresses, make_engine)
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Kills the process, and closes the sockets."""
        self._closed = True
        self._stack.close()

    def listen(self) -> None:
        """Has the running event loop deliver the core's messages from now on."""
        loop = asyncio.get_running_loop()

        def drain() -> None:
            # ZeroMQ's descriptor signals only changes, so this must go on until no message is left.
            deadline_ns = time.monotonic_ns() + _MAX_DRAIN_NS
            while message := self.receive():
                now_ns = time.monotonic_ns()
                is_stale = isinstance(message, EngineCoreOutputs) and now_ns - message.time_ns >= _STALE_NS
                # Fresh outputs are written to their streams before the next are read.
                if not is_stale or now_ns > deadline_ns:
                    loop.call_soon(drain)
                    return

        for descriptor, reader in ((self.output_socket.fileno(), drain), (self.sentinel, self.handle_exit)):
            loop.add_reader(descriptor, reader)
            self._stack.callback(loop.remove_reader, descriptor)
        drain()

    def receive(self) -> FromCore | None:
        """Passes one message to `on_message` and returns it, if any has come."""
        if self._closed or self.output_socket.get(zmq.EVENTS) != zmq.POLLIN:
            return None
        message: FromCore = self._decode(self.output_socket.recv())
        if isinstance(message, EngineCoreReady):
            self._input_socket.poll(_CONNECT_TIMEOUT_MS, zmq.POLLOUT)
            self._until_connected.close()
        elif isinstance(message, EngineCoreFailed):
            self.close()
        self._on_message(message)
        return message

    def handle_exit(self) -> None:
        """Delivers the core's last messages, and then its failure. Call it once `sentinel` is readable."""
        while not self._closed and self.output_socket.poll(_IN_TRANSIT_MS):
            self.receive()
        if self._closed:
            return
        code = self.process.wait()
        self.close()
        cause = f"signal {-code}" if code < 0 else f"status {code}"
        self._on_message(EngineCoreFailed(f"its process ended with {cause}."))

    def send(self, message: ToCore) -> None:
        """Sends a message, or drops it if the core has gone."""
        if not self._closed:
            with suppress(zmq.Again):
                self._input_socket.send(self._encode(message), zmq.NOBLOCK)

    def _bind_sockets(self, stack: ExitStack) -> list[str]:
        """Returns the addresses of the core's input and output."""
        # Only this user can enter the folder, and it is removed once the sockets are connected.
        self._until_connected = stack.enter_context(ExitStack())
        folder = self._until_connected.enter_context(scratch_folder("ipc"))
        addresses = [f"ipc://{folder}/{name}" for name in ("in", "out")]
        context = stack.enter_context(zmq.Context())
        self._input_socket = stack.enter_context(context.socket(zmq.PUSH))
        self.output_socket = stack.enter_context(context.socket(zmq.PULL))
        for socket, address in zip((self._input_socket, self.output_socket), addresses, strict=True):
            socket.hwm = socket.linger = 0
            try:
                socket.bind(address)
            except zmq.ZMQError as error:
                raise InputError(f"Cannot make a socket in {folder}: {error}. Change TMPDIR.") from None
        return addresses

    def _start_process(self, stack: ExitStack, addresses: list[str], make_engine: Callable[[], ServedEngine]) -> None:
        # The sentinel becomes readable once the core has ended, since only the core holds the pipe's other end.
        self.sentinel, child_end = os.pipe()
        stack.callback(os.close, self.sentinel)
        # The core's standard input tells it what to run, and closes when this process ends. It prints to our stderr.
        self.process = subprocess.Popen(
            [*python_command("testbed.serving.server.engine.core_main"), *addresses],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=2,
            pass_fds=[child_end],
            env=python_environment(),
        )
        os.close(child_end)
        stack.enter_context(self.process)
        stack.callback(self.process.kill)
        assert self.process.stdin
        with suppress(BrokenPipeError), open(self.process.stdin.fileno(), "wb", closefd=False) as pipe:
            cloudpickle.dump(make_engine, pipe)
