"""A failure outside testbed gives one message, and costs no finished figures."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import load_study
from testbed.errors import WorkerError
from testbed.results.storage import store
from testbed.studies.search import workers
from tests.helpers import run_cli

TUNE = ["tune", "--step-time", "10ms", "--input-len", 8, "--output-len", 2, "--max-num-seqs", 1, "--trials", 1]
TUNE += ["--num-prompts", 40, "--burstiness", "inf", "--slo", "p90_e2e<100ms", "--json"]


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_runs_that_cannot_be_stored_are_still_shown(monkeypatch, capsys):
    monkeypatch.setattr(store.pq, "ParquetWriter", full_disk)
    done = run_cli(capsys, "sim", "--num-prompts", 5, "--max-num-seqs", "1,2", "--json")
    assert [(line["completed"], line["run_dir"]) for line in done.json] == [(5, None)] * 2
    assert (done.code, done.err.count("\n"), "No space left" in done.err) == (1, 1, True)
    assert "TTFT" in run_cli(capsys, "sim", "--num-prompts", 5).out


@pytest.mark.parametrize("failing", ["os.fsync", "testbed.results.storage.store.pq.ParquetWriter"])
def test_a_study_that_cannot_be_stored_gives_its_advice_and_resumes(failing, monkeypatch, capsys):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    with monkeypatch.context() as patch:
        patch.setattr(failing, full_disk)
        done = run_cli(capsys, *TUNE)
    (first,) = done.json
    assert (done.code, done.err.count("\n"), first["feasible"], first["config_file"]) == (1, 1, True, None)
    (again,) = run_cli(capsys, *TUNE).json
    assert (again["study_dir"], again["request_rate"]) == (first["study_dir"], first["request_rate"])
    assert Path(load_study(again["study_dir"])["summary"]["run_dir"]).is_dir()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
@pytest.mark.parametrize(("redirection", "message"), [(">/dev/full", "No space left"), (">&-", "is closed")])
def test_a_standard_output_that_takes_nothing_gives_one_message(redirection, message):
    command = f'"$0" -m testbed catalog {redirection}'
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(["sh", "-c", command, sys.executable], capture_output=True, text=True, env=buffered)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True)


def test_a_killed_workers_job_runs_again_but_not_for_ever(monkeypatch, tmp_path):
    def square(number):
        killed = tmp_path / "killed"
        if number < 0 or (number == 2 and not killed.exists()):
            killed.touch()
            os.kill(os.getpid(), 9)
        return number**2

    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    monkeypatch.setattr(workers, "MAX_JOB_RETRIES", 1)
    with workers.workers(2) as pool:
        assert list(pool.map(square, [1, 2, 3])) == [1, 4, 9]
        with pytest.raises(WorkerError, match="lost 2 times"):
            list(pool.map(square, [-1, -2]))
