"""Checks and measures the real engine on a GPU, with no network, and writes one report.

    python -m experiments.gpu.check [--out gpu-check.md]
    python -m experiments.gpu.check --device cpu --model SMALL/config.json   # a rehearsal, without a GPU

experiments/gpu/parts.py lists the parts, and says how to add one.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from experiments.gpu import aims, report
from experiments.gpu.part_process import OUT_OF_TIME, Job, Outcome, run_parts
from experiments.gpu.parts import AS_TIME_ALLOWS, CORRECTNESS, TIMED

# It leaves a margin within ten minutes.
LIMIT_S = 570
# The timed parts get at least the rest.
CORRECTNESS_LIMIT_S = 200
# What it cannot do without. With one GPU it starts no server, and so needs none of the server's packages.
_PACKAGES = ("torch", "triton", "transformers", "numba", "pandas", "pyarrow", "scipy")
_PACKAGES += ("pydantic", "msgspec", "simpy", "chardet", "loky")
# Each process has a CUDA context and a few GB of tensors.
_MAX_PROCESSES = 14


def parse_arguments() -> argparse.Namespace:
    names = [part.name for part in CORRECTNESS + TIMED + AS_TIME_ALLOWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="Default: gpu-check.md, or cpu-rehearsal.md, numbered if it exists.")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for a rehearsal.")
    parser.add_argument("--model", help=f"It gets random weights. Default on a GPU: {aims.MODEL}.")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not arguments.device.startswith("cuda"):
        parser.error("--device must be cuda, cuda:N or cpu.")
    if arguments.device == "cpu" and not arguments.model:
        parser.error("--device cpu needs a small --model, since a CPU would take hours over the default.")
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}. Install the `real` extra's packages.")
    arguments.only = [name for name in names if name in arguments.only]
    return arguments


def processes_side_by_side(job: Job) -> int:
    # In a rehearsal they would all compile the same CPU kernels.
    if job.is_rehearsal:
        return 1
    return min(_MAX_PROCESSES, len(os.sched_getaffinity(0)))


def run_all(job: Job, names: list[str]) -> Iterator[Outcome]:
    """Runs the named parts, and yields each one's outcome as it ends."""
    end_s = time.monotonic() + LIMIT_S * job.patience
    processes = processes_side_by_side(job)
    correctness = [part for part in CORRECTNESS if part.name in names]
    yield from run_parts(correctness, job, processes, time.monotonic() + CORRECTNESS_LIMIT_S * job.patience)
    yield from run_parts([part for part in TIMED + AS_TIME_ALLOWS if part.name in names], job, 1, end_s)


def fails_the_check(outcome: Outcome) -> bool:
    if outcome.verdict == OUT_OF_TIME:
        return outcome.name not in {part.name for part in AS_TIME_ALLOWS}
    return outcome.verdict != "passed"


def main() -> None:
    began_s = time.monotonic()
    arguments = parse_arguments()
    os.environ["HF_HUB_OFFLINE"] = "1"
    # These need the packages that have just been looked for.
    from testbed.config.files import unused_path
    from testbed.models.catalog import hub_id

    out = arguments.out or unused_path(Path("cpu-rehearsal.md" if arguments.device == "cpu" else "gpu-check.md"))
    # The parts are in sessions of their own, and would keep the GPU.
    for ending_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending_signal, lambda *_: sys.exit(1))
    # The parts are killed, so multiprocessing would warn that it has to free their locks.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as scratch:
        profile = unused_path(out.with_suffix(".profile.json"))
        job = Job(arguments.device, hub_id(arguments.model or aims.MODEL), profile, Path(scratch))

        def write_report() -> None:
            text = report.whole_report(job, outcomes, arguments.only, time.monotonic() - began_s)
            out.write_text(text, encoding="utf-8")

        # It is written anew after each part, so that a check that is cut short leaves what it found.
        write_report()
        print(f"Writing {out}", flush=True)
        with closing(run_all(job, arguments.only)) as coming:
            for outcome in coming:
                outcomes.append(outcome)
                write_report()
                print(report.section(job, outcome), flush=True)
        print(report.opening(job, outcomes, arguments.only, time.monotonic() - began_s))
    sys.exit(any(map(fails_the_check, outcomes)))


if __name__ == "__main__":
    main()
