"""What the experiments share: timing whole processes, starting servers, and printing tables for the docs."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

TESTBED = (sys.executable, "-m", "testbed")
PEERS = Path(__file__).with_name("peers")
THREADS = str(len(os.sched_getaffinity(0)))
PEER_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": THREADS, "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
# By default vLLM leaves a core idle, and reports its use.
_VLLM_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


class Usage(NamedTuple):
    cpu_s: float
    peak_mb: float
    output: str


def measure(*command: Any) -> Usage:
    """Runs a command in a scratch folder. Its CPU time includes start-up, and that of its children."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as out:
        environment = os.environ | {"DO_NOT_TRACK": "1"}
        with subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=out, stderr=out) as process:
            _, status, usage = os.wait4(process.pid, 0)
        out.seek(0)
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{out.read()[-2000:]}")
        return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, out.read())


def serving(*arguments: Any) -> AbstractContextManager[tuple[str, int]]:
    return listening(*TESTBED, "serve", *map(str, arguments), "--port", "0")


@contextmanager
def listening(*command: Any) -> Iterator[tuple[str, int]]:
    """Starts a server, whose first line must name its URL, and yields that URL and its process id."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0], server.pid
        finally:
            server.terminate()


def vllm_environment(python: str) -> dict[str, str]:
    tcmalloc = Path("/usr/lib").glob("*/libtcmalloc_minimal.so.4")
    preloads = [*tcmalloc, *Path(python).parent.parent.glob("lib/libiomp5.so")]
    return PEER_ENVIRONMENT | _VLLM_VARIABLES | {"LD_PRELOAD": ":".join(map(str, preloads))}


class PeerProcess:
    """Runs a script of `peers/`, which answers each line of JSON with one, until the stack closes."""

    def __init__(
        self, python: str, script: str, *arguments: Any, environment: dict[str, str], stack: ExitStack
    ) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [python, PEERS / script, *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self.process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))

    def ask(self, *question: Any) -> Any:
        print(json.dumps(question), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            self._log.seek(0)
            raise SystemExit(f"{' '.join(map(str, self.process.args))} failed:\n{self._log.read()[-3000:]}")
        return json.loads(line)


def flags(**settings: Any) -> list[str]:
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), str(value))]


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[Sequence[Any]]:
    """Prints each row as it comes, so that a script that is cut off leaves those it had. Returns them."""
    print()
    printed = []
    print(*table_lines(headers, []), sep="\n", flush=True)
    for row in rows:
        print(_table_line(row), flush=True)
        printed.append(row)
    return printed


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    return map(_table_line, chain([headers, ["---"] * len(headers)], rows))


def _table_line(cells: Sequence[Any]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
