"""A server that is started for one trial."""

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

_GUARDIAN = Path(__file__).with_name("watchdog.py")
_POLL_S = 0.2
_PATIENCE_S = 5
_LAST_BYTES = 2000
_LAST_LINES = 3


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class LaunchedServer:
    """`stop` must follow `start`, however that went."""

    def __init__(self, command: list[str], connection: Connection) -> None:
        self._command, self._connection = command, connection
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._guardian: subprocess.Popen[bytes] | None = None
        self._environment = dict(os.environ)
        if self._environment.get(VLLM_KEY_VARIABLE):
            # vLLM would demand the user's key, which is never sent. So it stays guarded, by a key that may be.
            connection.key = connection.key or secrets.token_hex(16)
            self._environment[VLLM_KEY_VARIABLE] = connection.key

    async def start(self, timeout_s: float) -> None:
        """Returns once it lists its models. Raises `InputError`."""
        async with self._connection as connection:
            if (await connection.page("/v1/models", _PATIENCE_S))[0]:
                raise InputError(f"--url {connection.root}: a server is there already, and would be measured instead.")
            # In a session of its own, Ctrl-C does not reach it.
            self._guardian = subprocess.Popen(
                [sys.executable, "-I", str(_GUARDIAN), *self._command],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env=self._environment,
                start_new_session=True,
            )
            deadline_s = time.monotonic() + timeout_s
            while (await connection.page("/v1/models", _PATIENCE_S))[0] not in (200, 401, 403, 404):
                if ending := self.ending():
                    raise InputError(f"--launch: {ending}")
                if time.monotonic() > deadline_s:
                    raise InputError(f"--launch: nothing answered within --launch-timeout. {self._last_words()}")
                await asyncio.sleep(_POLL_S)

    def ending(self) -> str | None:
        """How it ended, if it has."""
        if self._guardian is None or (code := self._guardian.poll()) is None:
            return None
        return f"the server ended with status {code}. {self._last_words()}"

    def stop(self) -> None:
        if self._guardian:
            self._guardian.communicate()
        self._output.close()

    def _last_words(self) -> str:
        size = os.fstat(file := self._output.fileno()).st_size
        lines = os.pread(file, _LAST_BYTES, max(0, size - _LAST_BYTES)).strip().splitlines()[-_LAST_LINES:]
        words = [self._connection.without_key(error_message(line)) for line in lines]
        return f"Its last output: {' / '.join(words)}" if words else "It printed nothing."
