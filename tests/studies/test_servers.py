"""Tuning a server that is launched for each trial, and calibrating one that is up."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import testbed
from testbed.config import launch
from testbed.config.settings import Settings
from testbed.studies.tuning.dimensions import DEFAULT_SEARCH
from tests.helpers import ROOT, run_cli
from tests.serving.servers import eventually, is_alive, running

ENGINE = shlex.join([sys.executable, "-S", str(ROOT / "tests/serving/mock.py"), "--log", "starts.jsonl"])
LOAD = ("--slo", "p90_e2e<150ms", "--input-len", "20", "--output-len", "2", "--num-prompts", "40")


def starts():
    return (
        [json.loads(line) for line in Path("starts.jsonl").read_text().splitlines()]
        if Path("starts.jsonl").exists()
        else []
    )


def any_is_left():
    return any(is_alive(pid) for start in starts() for pid in start["pids"])


def test_failing_settings_are_never_advised_and_no_server_is_left(capsys):
    search = ("--search", "gpu-memory-utilization=0.9,0.98", "--search", "max-num-seqs=1,3", "--api-key", "hunter2")
    tune = ("tune", "--launch", ENGINE + " --slots {max_num_seqs}", *search, *LOAD, "--request-rate", 40, "--json")
    (summary,) = run_cli(capsys, *tune).json
    if "backlog keeps growing" in (summary.get("reason") or ""):
        # The confirming run lasts a second, so one stall of a busy machine fails it.
        (summary,) = run_cli(capsys, *tune).json
    assert summary["values"] == {"gpu_memory_utilization": 0.9, "max_num_seqs": 1}
    assert summary["launch_command"] == f"{ENGINE} --slots 1 --host 127.0.0.1 --port 8000 --gpu-memory-utilization 0.9"
    errors = sorted(trial["error"].rpartition(": ")[2] for trial in summary["trials"] if trial["error"])
    assert errors == ["out of memory", "three is no good", "three is no good"]
    assert "--slots" not in starts()[0]["arguments"]
    assert not any_is_left()
    assert not any(b"hunter2" in file.read_bytes() for file in Path("runs").rglob("*.*"))
    assert run_cli(capsys, "report", "runs").err == ""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_server_is_stopped_however_the_tuner_ends(how):
    with subprocess.Popen([sys.executable, "-m", "testbed", "tune", "--launch", ENGINE, *LOAD]) as tuner:
        eventually(any_is_left)
        os.kill(tuner.pid, how)
    eventually(lambda: not any_is_left())


def test_a_command_that_never_starts_is_named(capsys):
    for command, words in {
        "no-such-engine": "No such file",
        "engine {sparkle}": "{sparkle} is not a setting",
        "a 'b": "quotation",
    }.items():
        result = run_cli(capsys, "tune", "--launch", command, *LOAD)
        assert (result.code, words in result.err) == (2, True), result.err
    slow = run_cli(capsys, "tune", "--launch", "sh -c 'sleep 60'", "--launch-timeout", "100ms", "--trials", 1, *LOAD)
    assert "--launch-timeout" in slow.err


def test_settings_become_words_and_no_shell_reads_them():
    given = """vllm serve 'a b;$(x)' --max-num-seqs 8 --speculative-config '{"n": 1}'"""
    command = launch.complete_command(given, ["enable_prefix_caching", "scheduler", "slo"], DEFAULT_SEARCH, Settings())
    words = launch.fill_command(
        Settings(launch=command, enable_prefix_caching=False, long_prefill_token_threshold=64), 9
    )
    rest = "--host 127.0.0.1 --port 9 --long-prefill-token-threshold 64"
    rest += " --no-enable-prefix-caching --scheduling-policy fcfs"
    assert words == [*shlex.split(given), *rest.split()]


def test_a_profile_of_a_live_server_predicts_it(capsys):
    deployment = ("--gpu", "a100", "--max-model-len", 2048, "--max-num-seqs", 4)
    with running("--simulate", *deployment) as server:
        arguments = ("--url", server.url, "--duration", "15s", "--input-len", "100-300", "--output-len", "4-12")
        (profile,) = run_cli(capsys, "calibrate", *arguments, "--json").json
    assert profile["held_out"]["mean_tpot_ms"]["count"] >= 10
    assert profile["max_num_seqs"] == 4
    assert "taken to have --max-num-batched-tokens 2048." in " ".join(profile["warnings"])
    load = {"input_len": 200, "output_len": 10, "request_rate": 8, "num_prompts": 300, "out": None}
    truth, fitted = (
        testbed.simulate(gpu="a100", max_num_seqs=4, **load).summary,
        testbed.simulate(profile=profile["profile"], **load).summary,
    )
    assert fitted["num_blocks"] == truth["num_blocks"]
    for key in ("mean_tpot_ms", "mean_ttft_ms"):
        assert fitted[key] == pytest.approx(truth[key], rel=0.35)
