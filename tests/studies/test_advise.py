import shlex
import urllib.request

import pytest

import testbed
from testbed.config.settings import Settings, parse_settings
from testbed.cost.deployment import Deployment
from testbed.cost.profile import ConstantsProfile, Evidence, write_profile
from testbed.errors import InputError
from testbed.studies.advising.calibration import Calibration
from testbed.studies.advising.inputs import read_inputs
from testbed.studies.advising.replay import Arrivals
from testbed.studies.advising.terms import adjustable_model
from tests.helpers import run_cli
from tests.interop.metrics.pages import EPOCH, FakePrometheus, FakeServer
from tests.serving.servers import running
from tests.studies.metrics_pages import write_pages

MODEL = "meta-llama/Llama-3.1-8B"
LOAD = {"input_len": "500-1000", "output_len": "20-50", "num_prompts": 120, "seed": 11, "out": None}
SLO = "p90_ttft<300ms"
SMALL = {"trials": 4, "num_prompts": 150}


def advise(tmp_path, run, flags="", served=MODEL, cache_config=None, **settings):
    script = tmp_path / "serve.sh"
    script.write_text(f"vllm serve {MODEL} {flags}\n")
    pages = write_pages(run, tmp_path, served, **cache_config or {})
    return testbed.advise_deployment(deployment=script, **pages, **{"slo": SLO, "out": None, **SMALL, **settings})


def assert_advises_nothing(answer, words):
    summary = answer.summary
    assert not summary["matches"]
    assert not answer.feasible
    assert (answer.config, summary["headroom"], summary["gain"], summary["engine_commands"]) == (None, None, None, [])
    assert words in answer.reason
    assert summary["likely_causes"]


def test_the_metrics_of_a_much_slower_gpu_get_no_advice(tmp_path):
    run = testbed.simulate(gpu="l40s", request_rate=2, **LOAD | {"num_prompts": 60})
    assert_advises_nothing(advise(tmp_path, run, gpu="h100"), "times that of the H100")


def test_a_queue_that_the_flags_cannot_explain_gets_no_advice_even_on_an_unknown_device(tmp_path):
    run = testbed.simulate(max_num_seqs=1, request_rate=3, **LOAD | {"num_prompts": 60})
    assert_advises_nothing(advise(tmp_path, run, "--max-num-seqs 256"), "observed")


def test_another_model_or_too_few_requests_get_no_advice(tmp_path):
    run = testbed.simulate(request_rate=5, **LOAD)
    assert_advises_nothing(advise(tmp_path, run, served="Qwen/Qwen3-32B", gpu="h100"), "Qwen3-32B")
    run = testbed.simulate(request_rate=5, **LOAD | {"num_prompts": 12})
    assert_advises_nothing(advise(tmp_path, run, "--served-model-name chat", served="chat", gpu="h100"), "Only 12")


@pytest.fixture(scope="module")
def run_on_h100():
    return testbed.simulate(gpu="h100", request_rate=5, **LOAD | {"num_prompts": 40})


@pytest.mark.parametrize(
    ("flags", "cache_config", "words"),
    [
        ("", {"enable_prefix_caching": False}, "prefix caching off"),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": True}, "prefix caching on"),
        ("", {"cache_dtype": "fp8_e4m3"}, "KV cache is FP8"),
        ("--kv-cache-dtype fp8", {"cache_dtype": "auto"}, "KV cache is auto"),
        # An H200's pool. A million tokens of 128 KiB are 122 GiB.
        ("", {"num_gpu_blocks": 62_501, "block_size": 16}, "would take 122 GiB"),
    ],
)
def test_metrics_that_state_another_cache_get_no_advice(tmp_path, run_on_h100, flags, cache_config, words):
    assert_advises_nothing(advise(tmp_path, run_on_h100, flags, cache_config=cache_config, gpu="h100"), words)


def write_gpu_profile(path, gpu):
    """The shipped constants, as if 20 runs on this GPU had borne them out to within 2%."""
    evidence = dict.fromkeys(("mean_ttft_ms", "mean_tpot_ms"), Evidence(runs=20, rms=0.02, p90=0.03))
    deployment = Deployment.of(Settings(gpu=gpu))
    write_profile(ConstantsProfile(constants={}, evidence=evidence, deployments=[deployment.description]), path)
    return str(path)


def test_another_gpus_profile_is_not_taken_for_the_default_gpus(tmp_path, run_on_h100):
    with pytest.raises(InputError, match="Give --gpu"):
        advise(tmp_path, run_on_h100, profile=write_gpu_profile(tmp_path / "profile.json", "h200"))


def test_a_large_correction_widens_the_error_of_a_profile(tmp_path, run_on_h100):
    profile = write_gpu_profile(tmp_path / "profile.json", "h100")
    values, period = read_inputs({"profile": profile, "slo": SLO, **write_pages(run_on_h100, tmp_path)})
    adjustable = adjustable_model(parse_settings("advise", values), period)
    factors = {"step": 1.5, "prompt_token": 1, "front_end": 1}
    corrected = Calibration(adjustable, factors, Arrivals(), draws=[], figures=[], loss=0).cost_model().profile
    # Half of the correction is in doubt, and ln(1.5) is 0.4.
    assert corrected.evidence["mean_tpot_ms"].rms == pytest.approx(0.2, abs=0.01)


def test_another_engines_metrics_get_no_advice(tmp_path, run_on_h100):
    assert_advises_nothing(advise(tmp_path, run_on_h100, engine="sglang", gpu="h100"), "runs sglang")


@pytest.mark.parametrize(
    ("counters", "words", "mend"),
    [
        (
            {
                "spec_decode_num_drafts": 4000,
                "spec_decode_num_draft_tokens": 8000,
                "spec_decode_num_accepted_tokens": 3000,
            },
            "speculates",
            "num_speculative_tokens=2",
        ),
        ({"external_prefix_cache_hits": 20_000}, "KV connector", "--kv-tier"),
    ],
)
def test_work_that_is_not_simulated_gets_no_advice(tmp_path, run_on_h100, counters, words, mend):
    pages = write_pages(run_on_h100, tmp_path)
    with (tmp_path / "after.prom").open("a") as page:
        page.writelines(f'vllm:{name}_total{{engine="0"}} {count}\n' for name, count in counters.items())
    answer = testbed.advise_deployment(model=MODEL, slo=SLO, out=None, **pages)
    assert_advises_nothing(answer, words)
    assert mend in answer.summary["likely_causes"][0]


def test_the_observed_acceptance_rate_is_simulated(tmp_path):
    load = {"input_len": 100, "output_len": 40, "num_prompts": 40, "request_rate": 2, "step_time": "10ms", "out": None}
    load["max_num_seqs"] = 2
    run = testbed.simulate(speculative_config="method=ngram num_speculative_tokens=2 acceptance_rate=0.6", **load)
    pages = write_pages(run, tmp_path)
    script = tmp_path / "serve.sh"
    script.write_text(f"vllm serve {MODEL} --spec-method ngram --spec-tokens 2 --max-num-seqs 2")
    given = {"deployment": script, "step_time": "10ms", "slo": "p90_e2e<1s", "out": None, **pages}
    with pytest.raises(InputError, match="count no drafts"):
        testbed.advise_deployment(**given)
    drafted = run.summary["draft_tokens"]
    counters = {"drafts": drafted // 2, "draft_tokens": drafted, "accepted_tokens": run.summary["accepted_tokens"]}
    with (tmp_path / "after.prom").open("a") as page:
        page.writelines(f'vllm:spec_decode_num_{name}_total{{engine="0"}} {n}\n' for name, n in counters.items())
    summary = testbed.advise_deployment(**given, trials=1, num_prompts=40).summary
    assert summary["matches"], summary["differences"]
    assert summary["corrections"]["step"] == pytest.approx(1, abs=0.05)
    assert float(summary["config"]["speculative_config"]["acceptance_rate"]) == pytest.approx(0.6, abs=0.04)
    assert '"method":"ngram"' in summary["vllm_command"].replace(" ", "")
    assert_advises_nothing(
        testbed.advise_deployment(**given, speculative_config="num_speculative_tokens=1"), "drafts 2"
    )


def test_a_restart_at_an_unknown_time_gets_no_advice(tmp_path):
    pages = [
        FakeServer(EPOCH).serve(500).save(tmp_path / "before.prom"),
        FakeServer(EPOCH + 400).serve(100).save(tmp_path / "after.prom"),
    ]
    answer = testbed.advise_deployment(model=MODEL, metrics=pages, duration="10min", slo=SLO, out=None)
    assert_advises_nothing(answer, "restarted")


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_rolling_update_adds_neither_a_replica_nor_load(tmp_path, replicas):
    prometheus = FakePrometheus()
    for pod, minutes in {"a": range(21), "old": range(12), "new": range(10, 21)}.items():
        server = FakeServer(EPOCH - 999)
        for minute in minutes:
            prometheus.scrape(server.serve(60), 60 * minute, pod=pod)
    values, period = read_inputs(
        {"metrics": prometheus.save(tmp_path / "range.json"), "slo": SLO, "replicas": replicas}
    )
    assert values["replicas"] == 2
    assert period.rate == pytest.approx(41 / 20)


def test_hits_of_unknown_prefixes_change_neither_the_router_nor_the_replicas(tmp_path):
    fleet = {"replicas": 2, "router": "prefix-aware", "step_time": "10ms"}
    load = {"input_len": 300, "output_len": 3, "shared_prefix_len": 256, "num_prefixes": 8, "num_prompts": 100}
    run = testbed.simulate(request_rate=5, out=None, **load, **fleet)
    summary = advise(tmp_path, run, "--max-num-seqs 2", trials=1, num_prompts=60, **fleet).summary
    # One replica would be plenty for one system prompt.
    assert summary["headroom"]["low"] > 3
    assert summary["other_changes"] == []
    assert "router" not in summary["baseline"]["values"]
    assert any("--trace with prefixes" in warning for warning in summary["warnings"])


def test_a_server_that_is_slower_than_the_model_gets_its_own_capacity_and_more_replicas(tmp_path):
    # An M/D/1 queue: 2 steps of 25 ms a request serve 20 a second. One place is all that this pool has.
    load = {"input_len": 100, "output_len": 2, "num_prompts": 100, "out": None}
    server = {"async_scheduling": False, "num_blocks": 2}
    run = testbed.simulate(step_time="25ms", request_rate=30, **server, **load)
    # The capacity is that of the one replica which ran, whatever an autoscaler might add.
    server |= {"autoscale": "queue", "max_replicas": 8}
    summary = advise(tmp_path, run, step_time="18ms", slo="mean_e2e<400ms", trials=1, **server).summary
    assert summary["corrections"]["step"] == pytest.approx(25 / 18, rel=0.05)
    assert (summary["overloaded"], summary["slo_met"]) == (True, False)
    assert summary["baseline"]["capacity"]["rate"] == pytest.approx(20, rel=0.2)
    assert summary["headroom"]["share"] <= 0
    assert summary["limited_by"]["resource"] == "kv_cache"
    assert summary["changes"] == {"replicas": {"from": 1, "to": 2}}
    assert {"replicas": 2, "autoscale": "queue", "max_replicas": 8}.items() <= summary["config"].items()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--slo p99_ttft:1s", "--metrics"),
        ("PAGES", "--slo"),
        ("PAGES --slo p99_ttft:1s --max-num-seqs 4,8", "--max-num-seqs takes one value"),
        ("PAGES --slo p99_ttft:1s --request-rate 4", "--request-rate"),
        ("PAGES --slo p99_ttft:1s --gpu h100 --device cpu", "--device"),
    ],
)
def test_bad_input_is_refused_by_name(tmp_path, capsys, flags, words):
    pages = write_pages(testbed.simulate(request_rate=5, **LOAD | {"num_prompts": 40}), tmp_path)
    flags = flags.replace("PAGES", f"--metrics {','.join(pages['metrics'])} --duration 8s")
    result = run_cli(capsys, "advise", "--model", MODEL, "--out", tmp_path, *flags.split())
    assert result.code == 2
    assert words in result.err


def test_round_trip_against_a_simulated_server(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")
    load = {"input_len": "100-200", "output_len": "10-20", "request_rate": 30, "num_prompts": 60, "num_warmups": 0}
    load |= {"slo": "p90_ttft<500ms", "out": None}
    script = tmp_path / "serve.sh"
    script.write_text(f"vllm serve {MODEL} --max-num-seqs 2\n")
    pages = [tmp_path / "before.prom", tmp_path / "after.prom"]
    with running(MODEL, "--simulate", "--gpu", "a100", "--max-num-seqs", 2) as server:
        urllib.request.urlretrieve(f"{server.url}/metrics", pages[0])
        before = testbed.benchmark(url=server.url, **load).summary
        urllib.request.urlretrieve(f"{server.url}/metrics", pages[1])

    flags = f"--gpu a100 --duration {before['duration']:.2f}s --slo p90_ttft:500ms --trials 5 --num-prompts 200 --json"
    result = run_cli(capsys, "advise", "--deployment", script, "--metrics", *pages, "--out", tmp_path, *flags.split())
    (advice,) = result.json
    assert advice["matches"], advice["differences"]
    assert advice["slo_met"] is before["slo_met"] is False
    assert advice["baseline"]["config"]["max_num_seqs"] == 2
    assert advice["limited_by"]["resource"] == "max_num_seqs"
    assert advice["baseline"]["capacity"]["rate"] < 1.3 * before["request_throughput"]
    assert advice["gain"]["range"][0] > 0.5

    exported = run_cli(capsys, "export", advice["study_dir"], "--format", "command").out
    words = shlex.split(exported.replace("\\\n", " "), comments=True)
    with running(*words[words.index("serve") + 1 :], "--simulate", "--gpu", "a100") as server:
        after = testbed.benchmark(url=server.url, **load).summary
    assert after["request_goodput"] > 2 * before["request_goodput"]
    assert after["mean_ttft_ms"] < before["mean_ttft_ms"] / 2
