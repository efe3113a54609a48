import shlex

import pytest

from testbed import simulate, tune_config
from tests.helpers import run_cli, write_mooncake

QUICK = {"trials": 8, "num_prompts": 600}


def test_the_capacity_of_an_md1_queue_is_where_theory_puts_it():
    """With 50 ms of service, the mean time in the system is 75 ms at a load of one half."""
    fixed = {"max_num_seqs": 1, "max_num_batched_tokens": 512, "long_prefill_token_threshold": 0}
    tuning = tune_config(step_time="10ms", async_scheduling=False, output_len=5, slo="mean_e2e<75ms", **fixed)
    assert tuning.searched == ()
    assert tuning.summary["request_rate"] == pytest.approx(10, rel=0.04)


def test_an_itl_limit_is_met_by_a_smaller_budget_and_the_advice_repeats(capsys, tmp_path):
    flags = ["--slo", "max_itl<30ms", "--input-len", 4000, "--max-num-seqs", 64, "--trials", 8, "--num-prompts", 600]
    (study,) = run_cli(capsys, "tune", *flags, "--json").json
    assert study["feasible"]
    assert study["config"]["max_num_seqs"] == study["baseline"]["config"]["max_num_seqs"] == 64
    assert study["baseline"]["config"]["max_num_batched_tokens"] == 8192
    assert study["request_goodput"] > 3 * (study["baseline"]["request_goodput"] or 0)
    again = simulate(**study["config"], request_rate=study["request_rate"], num_prompts=2400, seed=1).summary
    assert (again["request_goodput"], again["slo_met"], again["steady"]) == (study["request_goodput"], True, True)


def test_the_printed_advice_names_what_was_studied_and_its_command_runs(capsys):
    out = run_cli(capsys, "tune", "--slo", "p99_e2e<500ms", "--trials", 3, "--num-prompts", 500).out
    assert all(text in out for text in ("Llama-3.1-8B", "H100", "512 tokens in", "Defaults", "Goodput"))
    (line,) = run_cli(capsys, *shlex.split(out.splitlines()[-1])[1:], "--json").json
    assert line["slo_met"]


def test_an_impossible_limit_is_infeasible_with_a_reason():
    summary = tune_config(slo="p99_e2e<5ms", trials=2, num_prompts=300).summary
    assert (summary["feasible"], summary["config"], summary["request_rate"]) == (False, None, None)
    assert "idle engine misses p99_e2e<5ms" in summary["reason"]


def test_prompts_that_never_fit_are_the_reason():
    tuning = tune_config(slo="p99_e2e<5s", max_model_len=100, **QUICK)
    assert not tuning.feasible
    assert "rejected" in tuning.reason


def test_a_loose_limit_is_not_met_by_a_short_overloaded_run():
    tuning = tune_config(slo="p99_e2e<60min", trials=1, num_prompts=1000)
    saturated = simulate(num_prompts=4000, out=None).summary["request_throughput"]
    assert 0.6 * saturated < tuning.summary["request_rate"] < 1.02 * saturated


def test_a_trace_is_sped_up_until_a_limit_is_missed(tmp_path):
    trace = write_mooncake(tmp_path / "t.jsonl", [(1000 * i, 8, 10) for i in range(50)])
    fixed = {"max_num_seqs": 1, "step_time": "10ms", "async_scheduling": False}
    tuning = tune_config(trace=trace, slo="max_ttft<10ms", trials=2, **fixed)
    assert tuning.summary["request_rate"] == pytest.approx(10, rel=0.011)
