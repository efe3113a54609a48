"""Runs parts of `make gpu-check` in another process, so that one that fails or hangs does not stop the others."""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from experiments.gpu.parts import Part

# Each process is forked from one that has imported these, which saves it seconds. None of them starts CUDA or
# OpenMP, which do not survive a fork. The CPU kernels would.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "numba", "testbed.studies.runs"])
_ERROR_CHARACTERS = 3000


class Job(NamedTuple):
    """What to check, and where the parts write."""

    device: str
    model: str
    profile: Path
    scratch: Path


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    text: str


class PartProcess:
    """A process that runs the parts it is given, one at a time. It ends with the first that does not pass."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(job, theirs))
        self._process.start()
        theirs.close()
        self.is_open = True

    def start(self, part: Part, end_s: float) -> None:
        """Starts a part, which has until its own limit or `end_s` on the monotonic clock."""
        self._part = part
        self._began_s = time.monotonic()
        self._end_s = min(end_s, self._began_s + part.limit_s)
        for suffix in ("out", "err"):
            self._file(suffix).touch()
        self._pipe.send(part)

    def wait(self) -> Outcome:
        """Returns what the part printed, with the end of its errors unless it passed."""
        verdict = "timed out"
        ended_s = self._end_s
        if self._pipe.poll(max(0, self._end_s - time.monotonic())):
            try:
                verdict, ended_s = self._pipe.recv()
            except (EOFError, ConnectionError):
                verdict = "failed"
                ended_s = time.monotonic()
        errors = ""
        if verdict != "passed":
            self.close()
            errors = self._file("err").read_text(errors="replace")[-_ERROR_CHARACTERS:]
        text = self._file("out").read_text(errors="replace")
        if errors:
            text += f"\n```\n{errors}\n```\n"
        return Outcome(self._part.name, verdict, ended_s - self._began_s, text)

    def close(self) -> None:
        """Ends the process, and any servers that it started."""
        if not self.is_open:
            return
        self.is_open = False
        # It has no group of its own until it has begun to run.
        self._process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()

    def _file(self, suffix: str) -> Path:
        return self._job.scratch / f"{self._part.name}.{suffix}"


def _serve(job: Job, pipe: Connection) -> None:
    # This imports torch, which the process that waits for the parts does without.
    from experiments.gpu.target import Target, WrongResultError

    os.setsid()
    os.environ["HF_HUB_OFFLINE"] = "1"
    target = None
    while True:
        part = pipe.recv()
        for stream, suffix in ((sys.stdout, "out"), (sys.stderr, "err")):
            with (job.scratch / f"{part.name}.{suffix}").open("a") as file:
                os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
        verdict = "failed"
        try:
            target = target or Target(job.device, job.model, job.profile)
            module, function = part.function.split(":")
            getattr(import_module(f"experiments.gpu.{module}"), function)(target)
            verdict = "passed"
        except WrongResultError:
            pass
        except Exception:
            traceback.print_exc()
        sys.stdout.flush()
        pipe.send((verdict, time.monotonic()))
