"""`make gpu-check`, rehearsed on the CPU."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.serving.servers import children_of

ENV = os.environ | {"PYTHONPATH": str(ROOT)}


def verdicts(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "experiments.gpu.check", *map(str, arguments)], capture_output=True, env=ENV
    )
    report = Path("gpu-check.md").read_text()
    return done.returncode, dict(re.findall(r"## (\w+): (\w+)", report)), report


def test_a_part_that_fails_is_reported_and_the_others_still_run():
    code, parts, report = verdicts("--device", "cpu", "--model", "no-such-model", "--only", "graphs", "kernels")
    assert (code, parts) == (1, {"graphs": "failed", "kernels": "passed"})
    assert "no-such-model: it is no file" in report


def test_a_part_that_outlasts_its_limit_is_ended_and_the_next_still_runs():
    script = "from experiments.gpu import check; check.CORRECTNESS[1] = check.CORRECTNESS[1]._replace(limit_s=0); check.main()"
    command = [sys.executable, "-c", script, "--device", "cpu", "--only", "graphs", "kernels"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert done.returncode == 1
    parts = re.findall(r"## (.+) within", Path("gpu-check.md").read_text())
    assert parts == ["kernels: passed", "graphs: timed out"]


def test_the_measuring_parts_run(tiny):
    code, _, report = verdicts("--device", "cpu", "--model", tiny, "--only", "graphs", "load")
    assert code == 0, report
    assert "times the reading of the weights" in report


def test_the_features_agree_with_the_plain_engine():
    code, _, report = verdicts("--device", "cpu", "--only", "features")
    assert (code, report.count("| yes |")) == (0, 14), report


def test_being_terminated_ends_the_running_part_and_keeps_an_older_report():
    report = Path("gpu-check.md")
    report.write_text("8 of 8 parts passed")
    arguments = ["--device", "cpu", "--only", "kernel_speed"]
    with subprocess.Popen([sys.executable, "-m", "experiments.gpu.check", *arguments], env=ENV) as check:
        while not (parts := children_of(check.pid)):
            assert check.poll() is None
            time.sleep(0.1)
        # By now it waits for the part, which takes longer than this to import torch.
        time.sleep(0.5)
        check.terminate()
    assert check.returncode == 1
    with pytest.raises(ProcessLookupError):
        os.kill(parts.pop(), 0)
    assert report.read_text() == "8 of 8 parts passed"
    assert "passed" not in Path("gpu-check-2.md").read_text()
