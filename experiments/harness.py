"""What the experiments share: timing whole processes, and printing tables for the docs."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

TESTBED = (sys.executable, "-m", "testbed")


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


def flags(**settings: Any) -> list[str]:
    return [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), str(value))]


def print_table(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    print()
    for row in (headers, ["---"] * len(headers), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
