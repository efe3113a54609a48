"""Checks and measures the real engine on a GPU, with no network, and writes one report.

    python experiments/gpu_check.py [--out gpu-check.md]
    python experiments/gpu_check.py --device cpu --model SMALL/config.json   # a rehearsal, without a GPU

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

# Limits in seconds. The last part has all that the others leave, which is 95 if they all hang.
ALL_S = 475
# These time nothing, so they run side by side. The others then have the GPU to themselves, one by one.
CHECKS = {"kernels": 150, "graphs": 150, "features": 150, "layouts": 150}
PARTS = CHECKS | {"kernel_speed": 40, "load": 120, "quantization": 70, "calibration": ALL_S}


class Part:
    def __init__(self, name: str, arguments: list[str], end_s: float, stack: ExitStack) -> None:
        """Starts it. It is killed when the stack closes."""
        script = Path(__file__).with_name(f"gpu_{name}.py" if name in ("features", "layouts") else "gpu_parts.py")
        self.name, self._began_s = name, time.monotonic()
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
        """The verdict, and its section of the report. If it failed, the end of its errors comes too."""
        try:
            verdict = "failed" if self._process.wait(max(0, self._end_s - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "timed out"
        self._kill()
        self._out.seek(0)
        self._errors.seek(0)
        text = self._out.read() + f"\n```\n{self._errors.read()[-3000:]}\n```\n" * (verdict != "passed")
        return verdict, f"\n## {self.name}: {verdict} within {time.monotonic() - self._began_s:.0f} s\n\n{text}"

    def _kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="meta-llama/Llama-3.1-8B", help="It gets random weights.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    given, verdicts = parser.parse_args(), []
    report = f"# testbed on {given.device}, with {given.model} on random weights\n"
    given.out.write_text(report, encoding="utf-8")
    # The parts are in sessions of their own, and would keep the GPU.
    for ending_signal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending_signal, lambda *_: sys.exit(1))
    arguments, began_s = [given.device, given.model, str(given.out.with_suffix(".profile.json"))], time.monotonic()
    for names in ([own for own in given.only if own in CHECKS], *([own] for own in given.only if own not in CHECKS)):
        with ExitStack() as stack:
            for part in [Part(name, arguments, began_s + ALL_S, stack) for name in names]:
                verdict, section = part.wait()
                verdicts.append(verdict)
                print(section, flush=True)
                given.out.write_text(report := report + section, encoding="utf-8")
    ending = f"\n{verdicts.count('passed')} of {len(verdicts)} parts passed, in {time.monotonic() - began_s:.0f} s."
    print(ending)
    given.out.write_text(f"{report}{ending}\n", encoding="utf-8")
    sys.exit(set(verdicts) != {"passed"})


if __name__ == "__main__":
    main()
