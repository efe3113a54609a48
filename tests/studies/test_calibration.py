"""A fit must find its way back to step times and constants that the test has planted."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

import testbed
from testbed.cost.constants import shipped_constants
from testbed.cost.profile import ConstantsProfile, DeviceProfile, StepTimes, read_profile, write_profile
from testbed.studies.calibration.step_fit import fit_steps
from tests.helpers import ROOT, run_cli

BENCH = ROOT / "tests/data/formats/vllm_bench_serve.json"
PLANTED = DeviceProfile(
    model="org/planted",
    dtype="bfloat16",
    device="a test",
    times=StepTimes(
        tokens=[(1, 9e6), (32, 14e6), (512, 150e6)],
        sampled=[(1, 1e6), (64, 5e6)],
        context_token_ns=900,
        prefill_pair_ns=80,
    ),
    kv_bytes_per_token=1000,
    max_num_batched_tokens=512,
    max_num_seqs=64,
    model_limit=4096,
    pool_tokens=100_000,
    measured_up_to={"context": 1000},
)


@pytest.fixture
def planted(tmp_path):
    write_profile(PLANTED, tmp_path / "planted.json")
    return tmp_path / "planted.json"


def test_a_profile_prices_steps_as_it_says_and_travels_with_the_run(planted):
    run = testbed.simulate(profile=planted, input_len=32, output_len=2, num_prompts=1)
    assert run.summary["mean_ttft_ms"] == pytest.approx(14 + 1 + 32 * 33 / 2 * 80e-6)
    assert run.summary["mean_tpot_ms"] == pytest.approx(9 + 1 + 33 * 900e-6)
    assert (run.config["model"], run.summary["num_blocks"]) == ("org/planted", 6250)
    assert DeviceProfile(**run.info["profile"]) == read_profile(planted) == PLANTED
    assert "contexts over 1,000" in testbed.simulate(profile=planted, input_len=2000).summary["warnings"][-1]


def test_each_chunk_reads_the_cache_again_and_a_burst_waits_for_the_api_server(planted):
    def ttft_ms(times, **load):
        write_profile(PLANTED.model_copy(update={"times": PLANTED.times.model_copy(update=times)}), planted)
        return testbed.simulate(profile=planted, output_len=1, out=None, **load).summary["mean_ttft_ms"]

    chunked = {"input_len": 300, "num_prompts": 1, "max_num_batched_tokens": 100}
    assert ttft_ms({"chunk_context_ns": 1e4}, **chunked) - ttft_ms({}, **chunked) == pytest.approx(1 + 2)
    serial = {"front_end_ns": 1e8, "front_end_request_ns": 1e8}
    assert ttft_ms(serial, input_len=1, num_prompts=3) == pytest.approx(200 + 10, abs=0.01)


def test_a_profile_says_how_its_engine_schedules_unless_a_flag_does(planted):
    write_profile(PLANTED.model_copy(update={"async_scheduling": False}), waiting := planted.with_name("waiting.json"))
    load = {"input_len": 32, "output_len": 20, "request_rate": 10, "num_prompts": 50, "out": None}

    def ttft(profile, **flags):
        return testbed.simulate(profile=profile, **load, **flags).summary["mean_ttft_ms"]

    assert ttft(waiting) == ttft(planted, async_scheduling=False) < ttft(planted)
    assert ttft(waiting, async_scheduling=True) == ttft(planted)
    study = testbed.tune_config(
        profile=waiting, slo="p90_ttft<1s", input_len=32, output_len=2, trials=1, num_prompts=200
    )
    assert study.summary["config"]["async_scheduling"] is False


def test_step_times_fitted_on_some_loads_predict_another(planted):
    def run(profile, rate, length):
        return testbed.simulate(profile=profile, request_rate=rate, input_len=length, num_prompts=150, out=None)

    seen = [run(planted, rate, length).steps for rate, length in ((2, 30), (20, 60), (4, 300), (2, 900), (99, 9))]
    times, held_out = fit_steps({name: column.to_numpy() for name, column in pd.concat(seen).items()})
    assert held_out["step_ms"]["median"] < 0.02
    write_profile(PLANTED.model_copy(update={"times": times}), fitted := planted.with_name("fitted.json"))
    for key in ("mean_ttft_ms", "mean_tpot_ms"):
        assert run(fitted, 6, 200).summary[key] == pytest.approx(run(planted, 6, 200).summary[key], rel=0.03)


def test_steps_that_all_sample_do_not_make_those_that_do_not_seem_free():
    rng = np.random.default_rng(0)
    prompts = np.append(rng.choice([2, 8, 32, 128], 200), [2048] * 4)
    samples, nothing = (prompts < 2048).astype(int), np.zeros_like(prompts)
    # The long steps met a fast spell of the machine.
    durations_ns = (10e6 + 1e6 * prompts + 2e6 * samples) * np.where(samples, rng.uniform(0.9, 1.1, len(prompts)), 0.8)
    steps = {"prefill_tokens": prompts, "prefill_samples": samples, "duration_ns": durations_ns}
    times, _ = fit_steps(steps | dict.fromkeys(("decode_tokens", "decode_context", "prefill_pairs"), nothing))
    assert dict(times.tokens)[8] == pytest.approx(18e6, rel=0.2)


def test_a_table_moves_the_constants_and_its_band_holds_only_for_what_was_measured(capsys, tmp_path):
    slow = asdict(shipped_constants())
    slow["bandwidth_slowdown"] *= 1.35
    slow["front_end_ms"] *= 2
    write_profile(ConstantsProfile(constants=slow), tmp_path / "slow.json")

    def figures(profile, clients, **settings):
        load = {"input_len": 300, "output_len": 10, "num_prompts": 2 * clients, "max_concurrency": clients}
        return testbed.simulate(profile=profile, **load, **settings, out=None).summary

    rows = [
        "id,model,gpu,load,concurrency,num_requests,isl,isl_min,isl_max,osl,osl_min,osl_max,ttft_mean_ms,tpot_mean_ms"
    ]
    for n in range(1, 11):
        seen = figures("slow.json", n)
        times = f"{seen['mean_ttft_ms']},{seen['mean_tpot_ms']}"
        rows.append(f"r{n},Llama-3.1-8B,h100,closed,{n},{2 * n},300,300,300,10,10,10,{times}")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    (line,) = run_cli(capsys, "calibrate", "--from", "t.csv", "--out", "fit.json", "--json").json
    assert line["held_out"]["mean_tpot_ms"]["count"] == 10
    truth, fitted, shipped = (figures(profile, 3)["mean_tpot_ms"] for profile in ("slow.json", "fit.json", None))
    assert abs(fitted / truth - 1) < 0.04 < abs(shipped / truth - 1) / 4

    def width(summary):
        low, high = summary["error_band"]["mean_tpot_ms"]
        return high / low

    elsewhere = figures("fit.json", 3, gpu="b200")
    assert width(figures("fit.json", 3)) < width(elsewhere) == pytest.approx(width(figures(None, 3)))
    assert "was not fitted to" in " ".join(elsewhere["warnings"])


def test_a_result_of_vllm_bench_serve_gives_a_profile_that_predicts_it(capsys):
    (line,) = run_cli(capsys, "calibrate", "--from", BENCH, "--json").json
    measured = json.loads(BENCH.read_text())
    predicted = testbed.simulate(profile=line["profile"], request_rate=1, input_len=128, output_len=32).summary
    for key in ("mean_ttft_ms", "mean_tpot_ms"):
        assert predicted[key] == pytest.approx(measured[key], rel=0.1)
        assert line["held_out"][key]["count"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("calibrate", "--model is needed"),
        ("calibrate --from nowhere.csv", "No such file"),
        ("calibrate --from runs", "Simulated runs, and those of --url, cannot"),
        ("calibrate --from planted.json", "not a usable result of `vllm bench serve`"),
        ("calibrate --model x -tp 2", "--tensor-parallel-size does not apply"),
        ("calibrate --gpu h100", "--gpu needs --model"),
        ("calibrate --model Qwen3-8B --gpu h100 --out p.json", "nothing to fit"),
        ("calibrate --model Qwen3-8B --gpu h100 --duration 1min", "--duration does not apply"),
        ("calibrate --model x --out notes.txt", "left as it is"),
        ("sim --profile newer.json", "from a newer release"),
        ("sim --profile damaged.json", "is damaged: times.context_token_ns"),
        ("sim --profile planted.json --model Qwen3-32B", "not of --model Qwen3-32B"),
        ("sim --profile planted.json -tp 2", "--tensor-parallel-size cannot apply"),
        ("sim --profile planted.json --step-time 1ms", "Leave one out"),
        ("sim --profile planted.json --explain", "--explain needs"),
    ],
)
def test_what_cannot_be_fitted_or_honoured_is_refused(capsys, tmp_path, planted, arguments, message):
    testbed.simulate(num_prompts=1)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "newer.json").write_text(planted.read_text().replace('"format_version": 1', '"format_version": 99'))
    (tmp_path / "damaged.json").write_text(planted.read_text().replace("900.0", "-1"))
    result = run_cli(capsys, *arguments.split())
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("gpu_memory_bytes", "tokens"), [(None, 80_000), (160_000_000, 71_200)])
def test_a_gpus_pool_loses_all_the_memory_that_a_lower_utilization_takes(tmp_path, gpu_memory_bytes, tokens):
    # From 0.9 to 0.72 is a fifth less, or 28.8 MB of the GPU, at 1,000 bytes a token.
    write_profile(PLANTED.model_copy(update={"gpu_memory_bytes": gpu_memory_bytes}), tmp_path / "profile.json")
    run = testbed.simulate(
        profile=tmp_path / "profile.json", gpu_memory_utilization=0.72, block_size=16, num_prompts=2, out=None
    )
    assert run.summary["num_blocks"] == pytest.approx(tokens / 16, abs=1)
