"""`make gpu-check`, rehearsed on the CPU."""

import csv
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from experiments.gpu import aims, report
from experiments.gpu.check import fails_the_check
from experiments.gpu.findings import Findings, Machine
from experiments.gpu.part_process import Job, Outcome, run_parts
from experiments.gpu.parts import AS_TIME_ALLOWS, CORRECTNESS, TIMED
from experiments.gpu.steps import prompt_flops
from experiments.gpu.vllm_loads import RUNS, load_of
from testbed import simulate
from testbed.config.settings import Settings
from testbed.interop.importers.deployments.hardware import gpu_named
from testbed.real.models.loader import find_model
from tests.helpers import ROOT, reference_data
from tests.serving.servers import eventually, is_alive

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
CHECK = [sys.executable, "-m", "experiments.gpu.check"]
STAND_INS = """
import os, pathlib, time

def waits(target):
    while not pathlib.Path("raised").exists():
        time.sleep(0.05)

def raises(target):
    pathlib.Path("raised").touch()
    print("so far")
    raise ValueError("broken")

def crashes(target):
    os._exit(1)

def hangs(target):
    pathlib.Path("pid.tmp").write_text(str(os.getpid()))
    pathlib.Path("pid.tmp").rename("pid")
    time.sleep(600)

def differs(target):
    from experiments.gpu.target import print_agreement
    print_agreement("Path", {"bad": lambda: False, "absent": lambda: "no library", "good": lambda: True})
"""


def verdicts_in(text):
    return dict(re.findall(r"## (\w+): (.+) within", text))


def test_the_whole_check_is_rehearsed_and_reads_as_no_gpus_result(tiny):
    done = subprocess.run([*CHECK, "--device", "cpu", "--model", tiny], env=ENVIRONMENT, capture_output=True)
    text = Path("cpu-rehearsal.md").read_text()
    assert done.returncode == 0, text
    assert list(verdicts_in(text).items()) == [(part.name, "passed") for part in CORRECTNESS + TIMED + AS_TIME_ALLOWS]
    assert not list(Path().glob("gpu-check*"))

    title, _, _, *sections = re.findall(r"^#.*", text, re.MULTILINE)
    assert all("CPU rehearsal" in heading for heading in (title, *sections))
    opening = text.partition("## Picked at start-up")[0]
    numbers = re.findall(r"^\| (\d) \| .+ \| \d+\.\d+.* \| [≤≥] .+ \| CPU rehearsal \|$", opening, re.MULTILINE)
    assert "".join(numbers) == "11234455"
    assert not re.search(r"(: |\| )(met|missed)\b", text)


def test_parts_that_go_wrong_are_reported_and_a_signal_ends_the_running_one():
    Path("stand_ins").mkdir()
    Path("stand_ins/parts.py").write_text(STAND_INS)
    Path("cpu-rehearsal.md").write_text("An older report")
    script = """
from experiments.gpu import check, parts
def stand_ins(*names):
    return [parts.Part(name, f"parts:{name}", 60, "stand_ins") for name in names]
check.processes_side_by_side = lambda job: 2
check.CORRECTNESS[:] = [parts.Part("slow", "parts:hangs", 0, "stand_ins"), *stand_ins("waits", "raises")]
check.TIMED[:] = stand_ins("crashes", "differs", "hangs")
check.AS_TIME_ALLOWS.clear()
check.main()
"""
    command = [sys.executable, "-c", script, "--device", "cpu", "--model", "unused"]
    with subprocess.Popen(command, env=ENVIRONMENT) as check:
        eventually(lambda: Path("pid").exists() or check.poll() is not None, seconds=300)
        check.terminate()
    assert check.returncode == 1
    eventually(lambda: not is_alive(int(Path("pid").read_text())))
    assert Path("cpu-rehearsal.md").read_text() == "An older report"
    text = Path("cpu-rehearsal-2.md").read_text()
    assert "slow (timed out), raises (failed), crashes (crashed), differs (failed), hangs (unfinished)" in text
    # It can end only if the part after it runs beside it.
    assert verdicts_in(text)["waits"] == "passed"
    assert re.search(r"so far.*ValueError: broken", text, re.DOTALL)
    assert "| bad | no |\n| absent | not run: no library |\n| good | yes |" in text


@pytest.mark.parametrize(
    ("device", "model", "expected"),
    [
        (
            "NVIDIA H100 80GB HBM3",
            aims.MODEL,
            ["met", "missed", "met", "missed", "met", "met as measured, but missed with a front end"],
        ),
        ("NVIDIA H100 PCIe", aims.MODEL, ["not judged"] * 6),
        ("NVIDIA H200", aims.MODEL, ["not judged"] * 6),
        ("NVIDIA H100 80GB HBM3", "Qwen/Qwen3-8B", ["not judged"] * 6),
    ],
)
def test_an_aim_is_judged_by_its_worst_case_and_only_where_it_applies(tmp_path, device, model, expected):
    findings = Findings(tmp_path)
    findings.add_machine(Machine(device, gpu_named(device), "torch"))
    findings.add_ratios("chosen_prefill", [1.0, 1.2])
    findings.add_ratios("our_prefill", [0.84, 1.2])
    findings.add_ratios("lone_step", [1.1])
    findings.add_ratios("prompt_step", [0.7])
    findings.add_ratios("tpot", [0.8, 0.99])
    findings.add_ratios("ttft", [0.9], [1.1], "a front end")
    findings.add_choices("The model", ["prefill attention: cudnn"])
    job = Job("cuda", model, Path("unused"), tmp_path)
    text = report.whole_report(job, [Outcome("steps", "passed", 1, "")], ["steps"], 1)
    verdicts = re.findall(r"^\| \d \|.* \| ([a-z, ]+)(?::.*)? \|$", text, re.MULTILINE)
    assert verdicts == [*expected[:4], "not measured", "not measured", *expected[4:]]
    assert "- prefill attention: cudnn" in text


def test_running_out_of_time_fails_the_check_only_before_the_sweep_has_ended(tmp_path):
    parts = [CORRECTNESS[0], TIMED[-1], AS_TIME_ALLOWS[0]]
    outcomes = run_parts(parts, Job("cpu", "unused", Path("unused"), tmp_path), 1, end_s=time.monotonic())
    assert list(map(fails_the_check, outcomes)) == [True, True, False]
    assert fails_the_check(Outcome(AS_TIME_ALLOWS[0].name, "timed out", 1, ""))


def test_a_prompts_arithmetic_is_that_of_the_published_sizes():
    config, _ = find_model(Settings(model=aims.MODEL, load_format="dummy"))
    embedding = 128_256 * 4096
    in_layers = 8_030_261_248 - 2 * embedding
    attention = 32 * 2 * 2048**2 * 4096
    assert prompt_flops(config, 2048) == pytest.approx(2 * 2048 * in_layers + attention + 2 * embedding, rel=1e-4)


def test_vllms_figures_and_loads_are_the_published_ones():
    with reference_data("serving/runs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (row["source"], row["model"]) == ("inferno", aims.MODEL)]
    for run in RUNS:
        load = load_of(run)
        sweep = [row for row in rows if row["experiment"].endswith(f"-i{run.input_tokens}-o{run.output_tokens}")]
        row = min(sweep, key=lambda row, run=run: abs(float(row["ttft_mean_ms"]) - run.mean_ttft_ms))
        assert (row["gpu"], row["tp"], row["quantization"], row["prefix_caching"]) == ("h100_sxm", "1", "none", "0")
        assert load["input_len"] == f"{row['isl_min']}-{row['isl_max']}"
        assert load["output_len"] == f"{row['osl_min']}-{row['osl_max']}"
        if row["load"] == "constant":
            assert run.requests_per_s == pytest.approx(float(row["rate_rps"]), rel=1e-3)
            assert load["burstiness"] == float("inf")
        else:
            assert load["max_concurrency"] == int(row["concurrency"])
        assert run.mean_ttft_ms == pytest.approx(float(row["ttft_mean_ms"]), rel=1e-3)
        assert run.mean_tpot_ms == pytest.approx(float(row["tpot_mean_ms"]), rel=1e-3)


def test_the_shortened_load_with_the_fewest_requests_has_the_latencies_of_a_long_one():
    run = RUNS[-1]
    server = {"model": aims.MODEL, "gpu": aims.GPU, "enable_prefix_caching": False, "out": None}
    load = load_of(run) | server | {"request_rate": run.requests_per_s}
    short = simulate(**load).summary
    long = simulate(**load | {"num_prompts": 1800}).summary
    for key in ("mean_ttft_ms", "mean_itl_ms"):
        assert short[key] == pytest.approx(long[key], rel=0.05)
