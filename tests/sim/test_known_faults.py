"""Faults that other simulators have shipped, each with an answer that can be worked out by hand."""

import json
import time

import pytest

from testbed import simulate
from testbed.cost.step_cost import FixedStep
from tests.helpers import FIXED, MS, engine_config, run_cli, serve, workload_of, write_mooncake


def test_n_tokens_have_n_minus_one_gaps():
    run = simulate(**FIXED, input_len=8, output_len=4, num_prompts=1)
    assert [run.summary[f"mean_{metric}_ms"] for metric in ("ttft", "itl", "tpot", "e2el")] == [10, 10, 10, 40]
    assert run.gaps.values.tolist() == [[10 * MS, 3]]


def test_one_token_has_no_gap_and_no_tpot():
    summary = simulate(**FIXED, input_len=8, output_len=1, num_prompts=1).summary
    assert [summary[f"mean_{metric}_ms"] for metric in ("ttft", "itl", "tpot", "e2el")] == [10, None, None, 10]


def test_a_preemption_counts_once_and_its_stall_is_kept():
    run = simulate(**FIXED, num_blocks=4, enable_prefix_caching=False, input_len=32, output_len=16, num_prompts=2)
    assert run.requests.ttft_ms.tolist() == [10, 10]
    assert run.requests.e2e_ms.tolist() == [160, 310]
    assert run.requests.preemptions.tolist() == [0, 1]
    assert run.steps.prefill_tokens[run.steps.prefill_tokens > 0].tolist() == [64, 33]
    assert run.gaps.values.tolist() == [[10 * MS, 29], [160 * MS, 1]]
    assert (run.summary["total_output_tokens"], run.summary["num_preemptions"]) == (32, 1)


def test_a_request_that_can_never_fit_is_rejected_and_counted(tmp_path):
    trace = write_mooncake(tmp_path / "t.jsonl", [(0, 9000, 10), (0, 100, 10)])
    run = simulate(trace=trace, max_model_len=8192, slo="p99_e2e<10s", max_concurrency=1, out=None)
    assert [run.summary[key] for key in ("completed", "rejected", "failed", "slo_met")] == [1, 1, 0, False]
    assert run.requests.status.tolist() == ["rejected", "completed"]
    assert "max_model_len" in run.requests.reason[0]


def test_a_prompt_larger_than_the_pool_is_rejected_too():
    summary = simulate(**FIXED, num_blocks=4, input_len=64, num_prompts=3).summary
    assert (summary["completed"], summary["rejected"], summary["mean_ttft_ms"]) == (0, 3, None)


def test_an_answer_that_does_not_fit_is_cut_short_with_a_warning():
    summary = simulate(**FIXED, max_model_len=40, input_len=32, output_len=16, num_prompts=1).summary
    assert summary["total_output_tokens"] == 8
    assert any("cut short" in warning for warning in summary["warnings"])


@pytest.mark.parametrize("overlap", [False, True])
def test_a_second_turn_reuses_the_first_turns_prompt_and_answer(overlap):
    turns = workload_of([(0, 192, 17), (1000, 256, 1)], prefixes=[[(209, "chat")], [(257, "chat")]])
    records = serve(turns, engine_config(async_scheduling=overlap))
    assert records.requests["cached_tokens"].tolist() == [0, 208]
    assert records.steps["prefill_tokens"][-1] == 48


def test_host_time_does_not_leak_into_simulated_time():
    class Sleepy(FixedStep):
        def step_ns(self, plan):
            time.sleep(0.002)
            return super().step_ns(plan)

    workload = workload_of([(7 * i, 20, 5) for i in range(20)])
    quick, slow = (serve(workload, engine_config(), cost=cost(MS)) for cost in (FixedStep, Sleepy))
    for actual, expected in ((quick.requests, slow.requests), (quick.steps, slow.steps)):
        assert all(actual[column].tolist() == expected[column].tolist() for column in actual)


def test_the_head_size_in_the_config_is_used(tmp_path):
    sizes = {"num_hidden_layers": 36, "hidden_size": 2560, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"model_type": "qwen3", "head_dim": 128, "intermediate_size": 9728, "vocab_size": 151936, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert simulate(model=tmp_path, num_prompts=1, out=None).summary["kv_bytes_per_token"] == 147_456


def test_flags_yaml_python_and_a_stored_run_give_one_result(tmp_path, capsys):
    (tmp_path / "study.yaml").write_text("request-rate: 25\nnum_prompts: 300\nslo: p99_ttft<1s\n")
    python = simulate(request_rate=25, num_prompts=300, slo="p99_ttft<1s")
    for arguments in (
        ["--request-rate", 25, "--num-prompts", 300, "--slo", "p99_ttft<1s"],
        ["--config", "study.yaml"],
        ["--config", python.path / "run.json"],
    ):
        (summary,) = run_cli(capsys, "sim", *arguments, "--json").json
        assert summary | {"run_dir": None} == python.summary | {"run_dir": None}


def test_waiting_in_the_client_counts():
    run = simulate(
        **FIXED, input_len=8, output_len=50, num_prompts=8, request_rate=10, burstiness="inf", max_concurrency=1
    )
    assert run.requests.e2e_ms.tolist() == list(range(500, 3301, 400))
    assert any("left late" in warning for warning in run.summary["warnings"])


def test_in_a_closed_loop_a_request_is_due_when_its_slot_frees():
    run = simulate(**FIXED, input_len=8, output_len=5, num_prompts=6, max_concurrency=2)
    assert (run.requests.due_ns / MS).tolist() == [0, 0, 50, 50, 100, 100]
    assert set(run.requests.e2e_ms) == {50}
    assert run.summary["warnings"] == []


@pytest.mark.parametrize(("count", "warned"), [(71, True), (298, True), (299, False)])
def test_too_few_requests_for_a_percentile_is_said(count, warned):
    summary = simulate(**FIXED, num_prompts=count, slo="p99_e2e<100s").summary
    assert any("299 requests" in warning for warning in summary["warnings"]) == warned


def test_mooncake_times_are_milliseconds_and_ties_keep_their_order(tmp_path):
    trace = write_mooncake(tmp_path / "t.jsonl", [(0, 30, 1), (3000, 20, 1), (3000, 10, 1), (3000, 15, 1)])
    requests = simulate(**FIXED, trace=trace).requests
    assert (requests.due_ns / 1e9).tolist() == [0, 3, 3, 3]
    assert requests.input_tokens.tolist() == [30, 20, 10, 15]


def test_synthetic_prompts_share_nothing_unless_asked_and_a_sweep_starts_each_run_cold():
    assert simulate(**FIXED, num_prompts=10).summary["cached_tokens"] == 0
    runs = simulate(**FIXED, num_prompts=10, shared_prefix_len=70, request_rate=[1, 2])
    assert [run.summary["cached_tokens"] for run in runs] == [9 * 64, 9 * 64]


def test_a_burst_is_served_in_the_order_that_it_was_sent_and_not_shortest_first():
    requests = simulate(input_len="100-8000", output_len=2, num_prompts=50, out=None).requests
    assert requests.admitted_ns.is_monotonic_increasing
    assert not requests.input_tokens.is_monotonic_increasing
