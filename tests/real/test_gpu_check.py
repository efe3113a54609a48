"""`make gpu-check`, rehearsed on the CPU."""

import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT


def verdicts(*arguments):
    done = subprocess.run(
        [sys.executable, ROOT / "experiments/gpu_check.py", *map(str, arguments)], capture_output=True
    )
    report = Path("gpu-check.md").read_text()
    return done.returncode, dict(re.findall(r"## (\w+): (\w+)", report)), report


def test_a_part_that_fails_is_reported_and_the_others_still_run():
    code, parts, report = verdicts("--device", "cpu", "--model", "no-such-model", "--only", "graphs", "kernels")
    assert (code, parts) == (1, {"graphs": "failed", "kernels": "passed"})
    assert "no-such-model: it is no file" in report


def test_the_measuring_parts_run(tiny):
    code, _, report = verdicts("--device", "cpu", "--model", tiny, "--only", "graphs", "load")
    assert code == 0, report
    assert "times the reading of the weights" in report


def test_the_features_agree_with_the_plain_engine():
    code, _, report = verdicts("--device", "cpu", "--only", "features")
    assert (code, report.count("| yes |")) == (0, 11), report
