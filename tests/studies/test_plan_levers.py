"""The levers of a plan, its choice among fleets of one price, and its account of the search."""

import re
from pathlib import Path

import pytest

from testbed import InputError, load_study, plan_fleet, simulate
from testbed.config.settings import parse_settings
from testbed.cost.gpus import find_gpu
from testbed.models.spec import find_model
from testbed.studies.planning import ranking
from testbed.studies.planning.candidates import Candidate, ScreenedLayout
from testbed.studies.planning.fleets import SizingJob
from testbed.studies.planning.levers import Levers, output_changes, weight_formats, without_open_mtp
from testbed.studies.planning.router_lever import for_two_pools, with_router
from testbed.studies.planning.screening import screen
from testbed.studies.planning.sizing import size_combined
from testbed.studies.search.probe import Probe
from tests.helpers import MD1_QUEUE, run_cli

DEEPSEEK = "deepseek-ai/DeepSeek-R1"
ONE_H100 = {"gpu": "h100", "tensor_parallel_size": 1, "pipeline_parallel_size": 1, "serving": "combined"}
UNTUNED = {"max_num_batched_tokens": 4096, "max_num_seqs": 64, "long_prefill_token_threshold": 0}
# A replica's cache holds about 6 of the 16 system prompts.
MANY_PREFIXES = {"input_len": 2080, "output_len": 2, "shared_prefix_len": 2048, "num_prefixes": 16}
SMALL_CACHE = {"block_size": 256, "num_blocks": 56, "max_model_len": 4096}
AS_IS = {"quantization": "none", "kv_cache_dtype": "auto"}


@pytest.fixture(autouse=True)
def short_studies(monkeypatch):
    monkeypatch.setattr("testbed.studies.planning.sizing._SIZING_REQUESTS", 500)
    monkeypatch.setattr("testbed.studies.planning.sizing._TUNING_REQUESTS", 150)
    monkeypatch.setattr("testbed.studies.planning.screening.SCREENING_REQUESTS", 150)


def test_a_router_that_adds_up_the_caches_is_found_and_the_fleet_fails_without_it():
    study = ONE_H100 | UNTUNED | MANY_PREFIXES | SMALL_CACHE | AS_IS
    plan = plan_fleet(**study, kv_tier="none", request_rate=150, slo="p90_ttft<200ms", out=None)
    assert plan.config["router"] == "cache-aware"
    outcomes = {change["config"].get("router"): change["outcome"] for change in plan.summary["changes"]}
    assert outcomes[None] == "no_gain"
    assert plan.summary["levers"]["kv_tier"]["state"] == "fixed"
    assert "--policy cache_aware" in plan.summary["engine_commands"][-1]
    threshold = plan.config["policy_param"]["router.balance_abs_threshold"]
    assert f"--balance-abs-threshold {threshold} " in plan.summary["engine_commands"][-1]
    load = {"request_rate": 150, "num_prompts": 1500, "seed": 9, "out": None}
    assert simulate(**plan.config, **load).summary["slo_met"]
    assert not simulate(**plan.config | {"router": "least-loaded", "policy_param": None}, **load).summary["slo_met"]


def test_a_tier_is_found_where_no_router_may_help_and_is_on_the_printed_line():
    study = ONE_H100 | UNTUNED | MANY_PREFIXES | SMALL_CACHE | AS_IS
    plan = plan_fleet(**study, router="round-robin", request_rate=30, slo="p90_ttft<200ms", out=None)
    (untiered,) = plan.summary["layouts"]
    assert plan.summary["gpus"] < untiered["gpus"]
    assert f"--kv-offloading-size {plan.config['kv_tier_gib']:g}" in plan.summary["engine_commands"][0]


def test_a_short_run_after_a_lead_in_agrees_with_a_long_one_from_empty_caches():
    load = {"num_prefixes": 64, "num_blocks": 1200, "slo": "p90_ttft<200ms"}
    layout = ONE_H100 | UNTUNED | MANY_PREFIXES | SMALL_CACHE | load
    warm = SizingJob(layout, 60).probe(parse_settings("plan", layout))
    cold = Probe("sim", warm.settings, error=warm.error)
    assert not cold(60, 200).holds
    assert warm(60, 200).holds
    assert warm(60, 200).slo_statistics == pytest.approx(cold(60, 3000).slo_statistics, rel=0.25)


def test_a_layout_is_ruled_out_only_at_a_size_that_fails():
    layout = ONE_H100 | UNTUNED | MANY_PREFIXES | SMALL_CACHE | {"router": "prefix-backlog", "slo": "p90_ttft<200ms"}
    job = SizingJob(layout, 150, cached_share=0.98)
    fleet = size_combined(job)
    assert fleet["replicas"] > 1
    assert size_combined(job._replace(fleet=fleet, max_engines=fleet["replicas"]))["replicas"] == fleet["replicas"]
    hopeless = size_combined(job._replace(fleet=fleet, max_engines=1))
    assert hopeless["too_few_engines"] == 1
    assert hopeless["sent"] < fleet["sent"] / 4


def test_the_bound_on_a_layout_covers_a_replica_that_sees_only_its_share_of_the_prefixes():
    layout = ONE_H100 | UNTUNED | MANY_PREFIXES | SMALL_CACHE
    share = Levers.of(layout, parse_settings("plan", layout), None).reusable_share
    routed = screen(SizingJob(layout | {"num_prefixes": 2}, 1))["most_rate"]
    assert screen(SizingJob(layout, 1))["most_rate"] < routed / 2
    assert screen(SizingJob(layout, 1, cached_share=share))["most_rate"] > 0.97 * routed


def test_formats_that_alter_the_output_are_marked_and_the_best_fleet_without_them_is_shown(capsys):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (ONE_H100 | UNTUNED).items()]
    printed = run_cli(capsys, "plan", *flags, "--request-rate=5", "--output-len=4", "--slo=p90_ttft<2s")
    (folder,) = Path("runs").glob("*-plan-*")
    summary = load_study(folder)["summary"]
    unaltered = summary["unaltered"]
    assert summary["gpus"] == unaltered["gpus"] == 1
    assert summary["headroom"] > unaltered["headroom"]
    assert unaltered["confirmed"]
    assert "The best fleet without it is 1 x H100" in " ".join(printed.out.split())
    assert "quantization" in summary["output_changes"]
    assert not {"quantization", "kv_cache_dtype"} & unaltered["config"].keys()
    assert "fp8*" in printed.out
    assert "router and KV tier (under 5% of prompt tokens are shared)" in printed.out
    outcomes = {each["config"].get("quantization"): each["outcome"] for each in summary["layouts"]}
    assert (outcomes[None], outcomes["int8"]) == ("sized", "slower")
    for log in (printed.err, (folder / "progress.log").read_text()):
        assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \w", line) for line in log.splitlines())
        assert "Confirming" in log


def test_other_limits_cost_what_a_queue_says():
    """A request takes 50 ms, so 45 ms is out of reach, and 90 ms allows more waiting than 60 ms."""
    queue = MD1_QUEUE | {"max_num_batched_tokens": 512, "serving": "combined", "router": "round-robin"}
    summary = plan_fleet(request_rate=50, slo="p90_e2e<60ms", **queue).summary
    tighter, looser = summary["slo_costs"].values()
    assert (tighter["slo"], tighter["gpus"]) == (["p90_e2e<45ms"], None)
    assert 3 <= looser["gpus"] < summary["gpus"]


def test_among_fleets_of_about_one_price_the_one_with_the_most_headroom_is_advised():
    def fleet(usd_per_hour, headroom, **values):
        sized = {"cells": 1, "prefill": 0, "replicas": 1, "capacity_factor": 1 + headroom}
        return Candidate(ScreenedLayout(ONE_H100 | values, 1, usd_per_hour, 1, 1), sized, 0)

    tight, roomy, dear = fleet(10, 0.04), fleet(10.2, 0.44, quantization="fp8"), fleet(11, 2)
    assert ranking.roomiest(ranking.cheapest_alike([tight, roomy, dear])) is roomy
    assert ranking.roomiest([fleet(10, 0.05, quantization="fp8"), tight]) is tight


@pytest.mark.parametrize(
    ("model", "gpu", "formats"),
    [
        ("Llama-3.3-70B-Instruct", "a100", ["int8"]),
        ("Llama-3.3-70B-Instruct", "h100", ["fp8", "int8"]),
        (DEEPSEEK, "h100", []),
        (DEEPSEEK, "b200", ["nvfp4", "mxfp4"]),
    ],
)
def test_weights_are_tried_in_the_narrower_formats_that_a_gpu_has_units_for(model, gpu, formats):
    assert weight_formats(find_model(model), find_gpu(gpu)) == formats


def test_a_checkpoint_s_own_format_alters_nothing():
    assert output_changes({"model": DEEPSEEK, "quantization": "fp8_block"}) == []
    assert output_changes({"model": DEEPSEEK, "kv_cache_dtype": "fp8_e4m3"}) == ["kv_cache_dtype"]


def test_drafts_are_searched_only_if_their_number_is_left_open_and_the_model_has_mtp_layers():
    assert without_open_mtp({"speculative_config": "acceptance_rate=0.8"})[1]["method"] == "mtp"
    assert without_open_mtp({"speculative_config": "acceptance_rate=0.8 num_speculative_tokens=2"})[1] is None
    with pytest.raises(InputError, match="has no MTP layers"):
        plan_fleet(request_rate=1, slo="p99_e2e<9s", speculative_config="acceptance_rate=0.8")


def test_drafts_make_a_limit_feasible_that_plain_decoding_misses():
    """Without drafts, each token takes a step of 10 ms."""
    study = MD1_QUEUE | {
        "model": DEEPSEEK,
        "gpu": "b200",
        "tp": 8,
        "max_num_batched_tokens": 512,
        "serving": "combined",
    }
    study |= {"step_time": "10ms", "output_len": 7}
    plan = plan_fleet(**study, request_rate=1, slo="p50_tpot<8ms", speculative_config="acceptance_rate=0.9")
    assert plan.config["speculative_config"]["method"] == "mtp"
    outcomes = {"speculative_config" in change["config"]: change["outcome"] for change in plan.summary["changes"]}
    assert outcomes[False] == "no_gain"


def test_a_layout_gets_only_a_router_that_its_export_starts():
    assert with_router({"engine": "sglang"}, 16)["router"] == "sglang-cache-aware"
    assert "router" not in with_router({"attn_dp_size": 8}, 16)
    assert for_two_pools(with_router({"engine": "trtllm"}, 16)) == {"engine": "trtllm"}
    assert for_two_pools(with_router({}, 16))["router"] == "cache-aware"


@pytest.mark.parametrize(("num_prefixes", "first"), [(1, 4), (200, 256)])
def test_a_hot_prefix_starts_with_a_low_balance_threshold_and_many_with_a_high_one(num_prefixes, first):
    values = MANY_PREFIXES | {"num_prefixes": num_prefixes}
    assert Levers.of(values, parse_settings("sim", values), None).first_choices()["router"] == first
