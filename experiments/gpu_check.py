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
from pathlib import Path

# In seconds. A part also ends when all together have had `ALL_S`.
PARTS = {
    "kernels": 70,
    "graphs": 60,
    "kernel_speed": 40,
    "load": 120,
    "calibration": 185,
    "quantization": 70,
    "features": 70,
    "layouts": 150,
}
ALL_S = 475


def run_part(name: str, arguments: list[str], limit_s: float) -> tuple[str, str]:
    """The verdict, and what the part printed. If it failed, the end of its errors comes too."""
    script = Path(__file__).with_name(f"gpu_{name}.py" if name in ("features", "layouts") else "gpu_parts.py")
    command = [sys.executable, "-u", str(script), name, *arguments]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, stdout=out, stderr=errors, env=environment, start_new_session=True) as process:
            try:
                verdict = "failed" if process.wait(limit_s) else "passed"
            except subprocess.TimeoutExpired:
                verdict = "timed out"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        out.seek(0)
        errors.seek(0)
        return verdict, out.read() + f"\n```\n{errors.read()[-3000:]}\n```\n" * (verdict != "passed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", default="meta-llama/Llama-3.1-8B", help="It gets random weights.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    given, verdicts = parser.parse_args(), []
    report = f"# testbed on {given.device}, with {given.model} on random weights\n"
    arguments, end_s = (
        [given.device, given.model, str(given.out.with_suffix(".profile.json"))],
        time.monotonic() + ALL_S,
    )
    for name in given.only:
        began_s = time.monotonic()
        verdict, text = run_part(name, arguments, max(0, min(PARTS[name], end_s - began_s)))
        verdicts.append(verdict)
        print(section := f"\n## {name}: {verdict} in {time.monotonic() - began_s:.0f} s\n\n{text}", flush=True)
        given.out.write_text(report := report + section, encoding="utf-8")
    sys.exit(set(verdicts) != {"passed"})


if __name__ == "__main__":
    main()
