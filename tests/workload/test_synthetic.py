import numpy as np
import pytest

from testbed import InputError, benchmark, simulate
from testbed.config.settings import parse_settings
from testbed.workload.presets import PRESETS
from testbed.workload.source import LoadSource
from tests.helpers import FIXED, run_cli, write_mooncake

TENANTS = ["name=paid share=1 priority=0 slo=p90_ttft<50ms input_len=100", "name=free share=3 priority=1"]


def workload(rate=None, seed=0, **settings):
    return LoadSource(parse_settings("sim", settings)).workload(rate, seed)


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [("100-900", 500, 231.2), ("lognormal:500:0.5", 500, 250), ("exponential:500", 500, 500), (500, 500, 0)],
)
def test_lengths_have_the_mean_and_spread_asked_for(text, mean, deviation):
    lengths = workload(input_len=text, num_prompts=100_000).input_tokens
    assert (lengths.mean(), lengths.std()) == pytest.approx((mean, deviation), rel=0.015)


def test_one_setting_moves_no_other_random_number():
    load = {"workload": "chat", "num_prompts": 300}
    base, longer, faster = workload(5, **load), workload(5, **load | {"num_prompts": 900}), workload(10, **load)
    for name in ("arrival_ns", "input_tokens", "output_tokens", "pause_ns", "predicted_tokens"):
        assert np.array_equal(getattr(base, name), getattr(longer, name)[:300])
    assert np.array_equal(base.input_tokens, faster.input_tokens)
    assert np.array_equal(base.output_tokens, workload(5, **load, input_len="200-300").output_tokens)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_runs_and_a_flag_overrides_it(name):
    summary = simulate(workload=name, output_len=3, request_rate=2, num_prompts=50, out=None).summary
    assert (summary["completed"], summary["total_output_tokens"]) == (50, 150)
    assert (summary["cached_tokens"] > 0) == (name != "code")


def test_each_system_prompt_misses_once():
    run = simulate(shared_prefix_len=256, num_prefixes=5, num_prompts=100, max_concurrency=1, **FIXED)
    assert run.summary["cached_tokens"] == 95 * 256


TURNS = {"input_len": 192, "output_len": 17, "turns": 2, "turn_len": 47, "think_time": "300ms", "num_prompts": 2}


@pytest.mark.parametrize("backend", ["sim", "real"])
def test_the_next_turn_follows_the_answer_and_hits_it(backend, tiny):
    requests = (simulate(**TURNS, **FIXED) if backend == "sim" else benchmark(model=tiny, **TURNS)).requests
    assert (requests.input_tokens.tolist(), requests.cached_tokens.tolist()) == ([192, 256], [0, 208])
    assert requests.due_ns[1] == requests.finish_ns[0] + 300e6


def test_a_closed_loop_keeps_a_slot_for_a_whole_conversation():
    run = simulate(**TURNS | {"num_prompts": 4}, max_concurrency=1, **FIXED)
    assert (run.requests.due_ns / 1e6).tolist() == [0, 470, 640, 1110]


def test_the_rate_counts_every_turn():
    load = workload(50, turns="1-9", num_prompts=50_000)
    assert load.rate == pytest.approx(50, rel=0.03)
    assert "Conversations last" in simulate(workload="chat", request_rate=50, out=None).summary["warnings"][0]


def test_tenants_have_their_own_shares_content_priorities_and_slos():
    load = {"tenant": TENANTS, "turns": "1-3", "request_rate": 60, "num_prompts": 2000, "slo": "p50_ttft<1s"}
    fcfs, priority = simulate(**load, max_num_seqs=20, scheduler=["fcfs", "priority"], **FIXED)
    requests = priority.requests
    assert (requests.tenant == "paid").mean() == pytest.approx(0.25, abs=0.04)
    assert requests.groupby("tenant", observed=True).input_tokens.min().to_dict() == {"paid": 100, "free": 512}
    assert [(row["tenant"], row["slo"]) for row in priority.summary["slos"]] == [
        (None, "p50_ttft<1000ms"),
        ("paid", "p90_ttft<50ms"),
    ]
    assert priority.summary["slos"][1]["value_ms"] < fcfs.summary["slos"][1]["value_ms"] / 2
    assert (requests.good == (requests.ttft_ms <= np.where(requests.tenant == "paid", 50, 1000))).all()
    assert priority.summary["slos"][0]["value_ms"] == pytest.approx(
        requests.ttft_ms[requests.tenant == "free"].median()
    )
    for row in priority.summary["by_tenant"]:
        assert row["p99_ttft_ms"] == pytest.approx(requests.ttft_ms[requests.tenant == row["tenant"]].quantile(0.99))


def test_results_break_down_by_prompt_length():
    run = simulate(input_len="100-3000", request_rate=5, num_prompts=300, out=None)
    parts = run.summary["by_prompt_length"]
    assert sum(part["completed"] for part in parts) == 300
    assert [part["max_input_tokens"] < edge for part, edge in zip(parts, (128, 512, 2048, 8192), strict=True)] == [
        True
    ] * 4
    assert parts[-1]["mean_ttft_ms"] == pytest.approx(run.requests.ttft_ms[run.requests.input_tokens >= 2048].mean())


@pytest.mark.parametrize(
    ("shape", "rates"),
    [
        ({"rate_shape": "flat"}, [100, 100, 100, 100]),
        ({"rate_shape": "ramp"}, [125, 175, 225, 275]),
        ({"rate_shape": "spike", "spike_at": "100s", "spike_length": "100s", "peak_factor": 5}, [100, 500, 100, 100]),
        ({"rate_shape": "daily"}, [200 + sign * 200 / np.pi for sign in (-1, 1, 1, -1)]),
        ({"rate_shape": "daily", "day_length": "100s"}, [200] * 4),
    ],
)
def test_the_rate_follows_its_shape(shape, rates):
    times_s = workload(100, duration="400s", **shape).arrival_ns / 1e9
    assert times_s.max() < 400
    assert np.bincount((times_s // 100).astype(int)) / 100 == pytest.approx(rates, rel=0.03)


def test_max_tokens_hides_the_true_length_and_predictions_are_as_wrong_as_asked():
    load = workload(output_len="100-900", max_tokens=600, prediction_error=0.3, num_prompts=50_000)
    assert (load.output_tokens.max(), set(load.max_tokens.tolist())) == (600, {600})
    ratios = load.predicted_tokens / load.output_tokens
    assert ratios.std() / ratios.mean() == pytest.approx(0.3, rel=0.03)


def test_the_summary_of_a_workload(capsys, tmp_path):
    rows = [(0, 1024, 10, [1, 2]), (1000, 1024, 20, [1, 3]), (4000, 600, 30, [4, 5])]
    (line,) = run_cli(capsys, "workload", write_mooncake(tmp_path / "t", rows), "--json").json
    assert (line["requests"], line["request_rate"], line["mean_output_tokens"], line["burstiness"]) == (3, 0.5, 20, 4)
    assert line["reusable_prefix_share"] == pytest.approx(512 / 2648)
    flags = ["--workload", "agents", "--request-rate", 1, "--burstiness", 0.5, "--num-prompts", 20_000]
    assert run_cli(capsys, "workload", *flags, "--json").json[0]["burstiness"] == pytest.approx(0.5, rel=0.2)
    assert "Reusable" in run_cli(capsys, "workload", *flags).out


def test_the_reusable_share_is_what_an_unbounded_cache_hits(capsys):
    (line,) = run_cli(capsys, "workload", "--workload", "agents", "--num-prompts", 200, "--json").json
    summary = simulate(workload="agents", num_prompts=200, max_concurrency=1, num_blocks=10**6, **FIXED).summary
    assert summary["cached_tokens"] / summary["total_input_tokens"] == pytest.approx(line["reusable_prefix_share"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_len": "900-100"}, "lower number first"),
        ({"input_len": "normal:5"}, "lognormal:MEAN:CV"),
        ({"think_time": "5s"}, "--think-time does nothing without --turns"),
        ({"num_prefixes": 3}, "without --shared-prefix-len"),
        ({"rate_shape": "ramp"}, "needs a finite --request-rate"),
        ({"rate_shape": "spike", "spike_at": "5s", "request_rate": 1}, "needs --duration"),
        ({"duration": "10s", "num_prompts": 5, "request_rate": 1}, "Leave one out"),
        ({"duration": "300d", "request_rate": 100}, "makes over"),
        ({"tenant": ["name=a", "name=a"]}, "twice"),
        ({"tenant": ["share=1"]}, "name"),
        ({"tenant": ["name=a slo=fast"]}, "--tenant a: --slo"),
        ({"tenant": ["name=a prioirty=1"]}, "Did you mean priority"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        simulate(**settings, **FIXED)


def test_a_tenants_preset_replaces_the_studys_and_yields_to_flags():
    load = workload(workload="chat", tenant="name=a workload=code", output_len=5)
    assert (load.prefixes, load.pause_ns, set(load.output_tokens.tolist())) == (None, None, {5})
