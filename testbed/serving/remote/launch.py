"""Starts and stops a server for one trial."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testbed.config.groups.server import VLLM_KEY_VARIABLE
from testbed.errors import InputError
from testbed.serving.remote.connection import Connection
from testbed.serving.remote.exchange import error_message

_WATCHDOG = Path(__file__).with_name("watchdog.py")
_POLL_S = 0.2
_PAGE_TIMEOUT_S = 5
_TAIL_BYTES = 2000
_TAIL_LINES = 3


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class LaunchedServer:
    """A server's process, run under the watchdog. `stop` must follow `start`, however that went."""

    def __init__(self, command: list[str], connection: Connection) -> None:
        self._command = command
        self._connection = connection
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._environment = dict(os.environ)
        if self._environment.get(VLLM_KEY_VARIABLE):
            # vLLM would demand the user's key, which is never sent. So it stays guarded, by a key that may be.
            connection.key = connection.key or secrets.token_hex(16)
            self._environment[VLLM_KEY_VARIABLE] = connection.key

    async def start(self, timeout_s: float) -> None:
        """Starts the server, and returns once it lists its models. Raises `InputError`."""
        async with self._connection as connection:
            if (await connection.get("/v1/models", _PAGE_TIMEOUT_S)).status:
                raise InputError(f"--url {connection.root}: a server is there already, and would be measured instead.")
            # In a session of its own, Ctrl-C does not reach it.
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", str(_WATCHDOG), *self._command],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env=self._environment,
                start_new_session=True,
            )
            deadline_s = time.monotonic() + timeout_s
            while (await connection.get("/v1/models", _PAGE_TIMEOUT_S)).status not in (200, 401, 403, 404):
                if ending := self.ending():
                    raise InputError(f"--launch: {ending}")
                if time.monotonic() > deadline_s:
                    raise InputError(f"--launch: nothing answered within --launch-timeout. {self._output_tail()}")
                await asyncio.sleep(_POLL_S)

    def ending(self) -> str | None:
        """Returns a message on how the server ended, or None if it has not."""
        if self._watchdog is None:
            return None
        code = self._watchdog.poll()
        if code is None:
            return None
        return f"the server ended with status {code}. {self._output_tail()}"

    def stop(self) -> None:
        if self._watchdog:
            self._watchdog.communicate()
        self._output.close()

    def _output_tail(self) -> str:
        descriptor = self._output.fileno()
        offset = max(0, os.fstat(descriptor).st_size - _TAIL_BYTES)
        lines = os.pread(descriptor, _TAIL_BYTES, offset).strip().splitlines()[-_TAIL_LINES:]
        if not lines:
            return "It printed nothing."
        redacted = [self._connection.redact(error_message(line)) for line in lines]
        return f"Its last output: {' / '.join(redacted)}"
