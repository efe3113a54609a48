"""Checks and measures the real engine on a GPU, with no network, and writes one report.

    python -m experiments.gpu.check [--out gpu-check.md]
    python -m experiments.gpu.check --device cpu --model SMALL/config.json   # a rehearsal, without a GPU

experiments/gpu/parts.py lists the parts, and says how to add one.
"""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from experiments.gpu.part_process import Job, Outcome, PartProcess
from experiments.gpu.parts import CORRECTNESS, TIMED, Part
from testbed.config.files import unused_path

# It leaves a margin within ten minutes.
LIMIT_S = 570


def side_by_side(parts: list[Part], job: Job, end_s: float) -> Iterator[Outcome]:
    with ExitStack() as stack:
        processes = [stack.enter_context(closing(PartProcess(job))) for _ in parts]
        for process, part in zip(processes, parts, strict=True):
            process.start(part, end_s)
        for process in processes:
            yield process.wait()


def one_by_one(parts: list[Part], job: Job, end_s: float) -> Iterator[Outcome]:
    with ExitStack() as stack:
        process = None
        for part in parts:
            if time.monotonic() >= end_s:
                yield Outcome(part.name, "not run", 0, "No time was left.\n")
                continue
            if not (process and process.is_open):
                process = stack.enter_context(closing(PartProcess(job)))
            process.start(part, end_s)
            yield process.wait()


def main() -> None:
    names = [part.name for part in CORRECTNESS + TIMED]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="Default: gpu-check.md, or gpu-check-2.md if that exists.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="meta-llama/Llama-3.1-8B", help="It gets random weights.")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()
    out = arguments.out or unused_path(Path("gpu-check.md"))
    # The parts are in sessions of their own, and would keep the GPU.
    for ending_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending_signal, lambda *_: sys.exit(1))
    end_s = time.monotonic() + LIMIT_S
    verdicts = set()
    with out.open("w", encoding="utf-8", buffering=1) as report, tempfile.TemporaryDirectory() as scratch:
        report.write(f"# testbed on {arguments.device}, with {arguments.model} on random weights\n")
        job = Job(arguments.device, arguments.model, unused_path(out.with_suffix(".profile.json")), Path(scratch))
        for run, parts in ((side_by_side, CORRECTNESS), (one_by_one, TIMED)):
            with closing(run([part for part in parts if part.name in arguments.only], job, end_s)) as outcomes:
                for outcome in outcomes:
                    section = f"\n## {outcome.name}: {outcome.verdict} within {outcome.seconds:.0f} s\n\n{outcome.text}"
                    print(section, flush=True)
                    report.write(section)
                    verdicts.add(outcome.verdict)
    sys.exit(verdicts != {"passed"})


if __name__ == "__main__":
    main()
