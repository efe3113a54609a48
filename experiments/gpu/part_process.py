"""Runs parts of `make gpu-check` in another process, so that one that fails or hangs does not stop the others."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from experiments.gpu.findings import Findings
from experiments.gpu.parts import Part

# Each process is forked from one that has imported these, which saves it seconds. None of them starts CUDA or
# OpenMP, which do not survive a fork. The CPU kernels would.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "numba", "testbed.studies.runs"])
_ERROR_CHARACTERS = 3000
# The verdict of a part that the check's own limit cuts short or leaves out.
OUT_OF_TIME = "out of time"


class Job(NamedTuple):
    """What to check, and where the parts write."""

    device: str
    model: str
    profile: Path
    scratch: Path

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"

    @property
    def patience(self) -> int:
        """The factor on time limits. They are set for a machine with many cores that does nothing else."""
        return 10 if self.is_rehearsal else 1


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float
    text: str


def run_parts(parts: Iterable[Part], job: Job, max_processes: int, end_s: float) -> Iterator[Outcome]:
    """Runs the parts in so many processes, until `end_s` on the monotonic clock. Yields each outcome as it comes."""
    waiting = deque(parts)
    idle: list[_PartProcess] = []
    busy: list[_PartProcess] = []
    # A trial that shared the GPU with other parts must not decide for the timed ones, or for a later engine.
    verdicts = Path(tempfile.mkdtemp(dir=job.scratch))
    with ExitStack() as stack:
        while waiting or busy:
            while waiting and len(busy) < max_processes:
                part = waiting.popleft()
                if time.monotonic() >= end_s:
                    yield Outcome(part.name, OUT_OF_TIME, 0, "No time was left. Name it after `--only` to run it.")
                    continue
                process = idle.pop() if idle else stack.enter_context(closing(_PartProcess(job, verdicts)))
                process.start(part, end_s)
                busy.append(process)
            if busy:
                wait([process.pipe for process in busy], min(process.end_s for process in busy) - time.monotonic())
            for process in [process for process in busy if process.has_ended()]:
                busy.remove(process)
                outcome = process.outcome()
                if process.is_open:
                    idle.append(process)
                yield outcome


class _PartProcess:
    """A process that runs the parts it is given, one at a time. One that does not pass may spoil CUDA, and ends it."""

    def __init__(self, job: Job, verdicts: Path) -> None:
        self._job = job
        self.pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(job, verdicts, theirs))
        self._process.start()
        theirs.close()
        self.is_open = True

    def start(self, part: Part, end_s: float) -> None:
        """Starts a part, which has until its own limit or `end_s`."""
        self._part = part
        self._began_s = time.monotonic()
        own_end_s = self._began_s + part.limit_s * self._job.patience
        self.end_s = min(end_s, own_end_s)
        self._late_verdict = "timed out" if own_end_s < end_s else OUT_OF_TIME
        for suffix in ("out", "err"):
            self._file(suffix).touch()
        self.pipe.send(part)

    def has_ended(self) -> bool:
        return self.pipe.poll() or time.monotonic() >= self.end_s

    def outcome(self) -> Outcome:
        """Returns what the part printed, with the end of its errors unless it passed."""
        seconds = time.monotonic() - self._began_s
        try:
            verdict = self.pipe.recv() if self.pipe.poll() else self._late_verdict
        except (EOFError, ConnectionError):
            verdict = "crashed"
        errors = ""
        if verdict != "passed":
            self.close()
            errors = self._file("err").read_text(errors="replace")[-_ERROR_CHARACTERS:]
        text = self._file("out").read_text(errors="replace")
        if errors:
            text += f"\n```\n{errors}\n```\n"
        return Outcome(self._part.name, verdict, seconds, text)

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


def _serve(job: Job, verdicts: Path, pipe: Connection) -> None:
    os.setsid()
    os.environ["TESTBED_CACHE_ROOT"] = str(verdicts)
    target = None
    while True:
        part = pipe.recv()
        for stream, suffix in ((sys.stdout, "out"), (sys.stderr, "err")):
            with (job.scratch / f"{part.name}.{suffix}").open("a") as file:
                os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
        # Only here, so that an error is in the report, and the process that waits for the parts needs no torch.
        from experiments.gpu.target import Target, WrongResultError

        verdict = "failed"
        try:
            target = target or Target(job.device, job.model, job.profile, Findings(job.scratch))
            resolve_name(f"{part.package}.{part.function}")(target)
            target.free_memory()
            verdict = "passed"
        except WrongResultError:
            pass
        except Exception:
            traceback.print_exc()
        sys.stdout.flush()
        pipe.send(verdict)
