"""Checks and measures the real engine on a GPU, with no network, and writes one report.

    python experiments/gpu/check.py [--out gpu-check.md]
    python experiments/gpu/check.py --device cpu --model SMALL/config.json   # a rehearsal, without a GPU

Each part runs in a process of its own and has a time limit, so one that fails or hangs does not stop the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from testbed.config.files import unused_path

# Limits in seconds. The last part has all that the others leave, which is 95 if they all hang.
ALL_S = 475
# These time nothing, so they run side by side. The others then have the GPU to themselves, one by one.
CHECKS = {"kernels": 150, "graphs": 150, "features": 150, "layouts": 150}
PARTS = CHECKS | {"kernel_speed": 40, "load": 120, "quantization": 70, "calibration": ALL_S}


class Part:
    def __init__(self, name: str, arguments: list[str], end_s: float, stack: ExitStack) -> None:
        """Starts the part's process, which is killed when the stack closes."""
        script = Path(__file__).with_name(f"{name}.py" if name in ("features", "layouts") else "parts.py")
        self.name = name
        self._began_s = time.monotonic()
        self._end_s = min(end_s, self._began_s + PARTS[name])
        self._out = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-u", str(script), name, *arguments],
            stdout=self._out,
            stderr=self._errors,
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            start_new_session=True,
        )
        stack.callback(self._kill)

    def wait(self) -> tuple[str, str]:
        """Returns the verdict and the part's section of the report, with the end of its errors unless it passed."""
        try:
            verdict = "failed" if self._process.wait(max(0, self._end_s - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
        self._kill()
        self._out.seek(0)
        self._errors.seek(0)
        text = self._out.read()
        if verdict != "passed":
            text += f"\n```\n{self._errors.read()[-3000:]}\n```\n"
        return verdict, f"\n## {self.name}: {verdict} within {time.monotonic() - self._began_s:.0f} s\n\n{text}"

    def _kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def run_parts(chosen: list[str], arguments: list[str], report: TextIO) -> list[str]:
    """Runs the chosen parts, adds their sections to the report, and returns their verdicts."""
    verdicts = []
    began_s = time.monotonic()
    side_by_side = [name for name in chosen if name in CHECKS]
    alone = [[name] for name in chosen if name not in CHECKS]
    for names in (side_by_side, *alone):
        with ExitStack() as stack:
            for part in [Part(name, arguments, began_s + ALL_S, stack) for name in names]:
                verdict, section = part.wait()
                verdicts.append(verdict)
                print(section, flush=True)
                report.write(section)
    ending = f"\n{verdicts.count('passed')} of {len(verdicts)} parts passed, in {time.monotonic() - began_s:.0f} s."
    print(ending)
    report.write(f"{ending}\n")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="Default: gpu-check.md, or gpu-check-2.md if that exists.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="meta-llama/Llama-3.1-8B", help="It gets random weights.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    out = arguments.out or unused_path(Path("gpu-check.md"))
    # The parts are in sessions of their own, and would keep the GPU.
    for ending_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending_signal, lambda *_: sys.exit(1))
    # Each section is written as it comes, so that a check that is cut short leaves what it found.
    with out.open("w", encoding="utf-8", buffering=1) as report:
        print(f"Writing {out}", flush=True)
        report.write(f"# testbed on {arguments.device}, with {arguments.model} on random weights\n")
        profile = out.with_suffix(".profile.json") if out.is_file() else Path("gpu-check.profile.json")
        verdicts = run_parts(arguments.only, [arguments.device, arguments.model, str(unused_path(profile))], report)
    sys.exit(set(verdicts) != {"passed"})


if __name__ == "__main__":
    main()
