"""What the pages work out, with no browser."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from testbed import InputError, simulate
from testbed.dashboards import form
from testbed.dashboards.bottleneck import find_bottleneck
from testbed.dashboards.curves import curves_of, labels_of
from testbed.dashboards.figures import over_time
from testbed.dashboards.figures.over_time import peaks
from testbed.dashboards.figures.roofline import roofline_plot
from testbed.dashboards.pages import curves, run
from testbed.dashboards.report import report
from testbed.dashboards.run_index import RunIndex
from testbed.dashboards.run_records import RunRecords
from testbed.dashboards.view import View
from testbed.results.storage import outline, store, tables
from testbed.results.storage.stored import statistic_of
from tests.helpers import FIXED, run_cli, write_mooncake


def stored_curves():
    return list(curves_of(RunIndex(Path("runs")).contents().runs.values()).values())


def test_each_configuration_is_one_curve_named_by_what_sets_it_apart():
    simulate(request_rate=[30, 5], max_num_batched_tokens=[256, 512], input_len=100, num_prompts=50)
    simulate(max_concurrency=[2, 8], input_len=100, num_prompts=50, gpu="a100")
    found = stored_curves()
    loads = ([str(point.load) for point in curve.points] for curve in found)
    assert dict(zip(labels_of(found), loads, strict=True)) == {
        "Llama-3.1-8B on H100 SXM 80GB (simulated), max_num_batched_tokens=256": ["5.00 requests/s", "30.0 requests/s"],
        "Llama-3.1-8B on H100 SXM 80GB (simulated), max_num_batched_tokens=512": ["5.00 requests/s", "30.0 requests/s"],
        "Llama-3.1-8B on A100 SXM 80GB (simulated, closed loop)": ["2 clients", "8 clients"],
    }


def test_a_point_is_the_mean_of_its_longest_runs_with_each_seed_once():
    runs = simulate(request_rate=20, num_prompts=200, repeats=3)
    simulate(request_rate=20, num_prompts=[200, 50])
    ((point,),) = (curve.points for curve in stored_curves())
    values = [repeat.summary["mean_e2el_ms"] for repeat in runs]
    bounds = stats.t.interval(0.95, 2, np.mean(values), stats.sem(values))
    assert tuple(point.latency("mean", "e2e")) == pytest.approx((np.mean(values), *bounds))


def test_identical_repeats_give_no_band(tmp_path):
    simulate(trace=write_mooncake(tmp_path / "t.jsonl", [(100 * at, 8 + at, 2) for at in range(40)]), repeats=3)
    ((point,),) = (curve.points for curve in stored_curves())
    assert len(point.entries) == 3
    assert point.latency("mean", "e2e")[1:] == point.figure("request_throughput")[1:] == (None, None)


def test_a_short_run_that_passes_above_a_failure_is_no_capacity():
    simulate(request_rate=[10, 90], num_prompts=2000, slo="p99_e2e<1s")
    assert simulate(request_rate=100, num_prompts=10, slo="p99_e2e<1s").summary["slo_met"]
    (curve,) = stored_curves()
    assert (curve.capacity.load.rate, curve.bounds) == (10, (10, 90, []))


def test_a_run_that_loses_requests_does_not_hold_and_a_tenants_slo_is_named():
    simulate(request_rate=1, num_prompts=20, max_model_len=100)
    simulate(request_rate=1, num_prompts=20, tenant=["name=paid slo=p99_ttft<1s"])
    paid, lossy = stored_curves()
    assert (lossy.bounds, list(paid.newest.slos)) == ((None, 1, []), ["p99_ttft<1000ms for paid"])


def test_conversations_that_outlast_their_run_show_no_capacity_anywhere(capsys):
    flags = ["--workload", "chat", "--request-rate", "10,28", "--num-prompts", 300]
    words = "No rate is shown to hold. The runs at 10.0, 28.0 requests/s are inconclusive"
    assert words in run_cli(capsys, "sim", *flags).out
    (curve,) = stored_curves()
    assert (curve.capacity, curve.bounds) == (None, (None, None, [10, 28]))
    assert words in report([Path("runs")])[0]


def test_a_stored_capacity_search_has_the_same_bounds_on_its_curve():
    queue = FIXED | {"out": "runs", "max_num_seqs": 1, "input_len": 8, "output_len": 2}
    capacity = simulate(find_capacity=True, slo="p90_e2e<60s", num_prompts=120, **queue).summary["capacity"]
    (curve,) = stored_curves()
    assert curve.bounds[:2] == (capacity["low"], capacity["high"])
    # Each request takes 20 ms.
    assert 40 < capacity["low"] < capacity["high"] < 60


@pytest.mark.parametrize("metric", ["ttft", "tpot", "itl", "e2e"])
def test_a_percentile_read_from_the_tables_is_of_the_requests_in_the_summary(metric):
    stored = simulate(request_rate=40, num_prompts=1500, trim=True)
    from_tables, from_summary = (statistic_of(stored, name, metric) for name in ("p90.0", "p90"))
    assert from_tables.value == pytest.approx(from_summary.value)
    assert metric == "itl" or tuple(from_tables) == pytest.approx(tuple(from_summary), rel=0.02)


@given(st.lists(st.tuples(st.integers(0, 63), st.integers(0, 63), st.integers(0, 2), st.integers(1, 9)), min_size=1))
def test_thinning_keeps_the_peak_of_every_bin(rows):
    one, other, lanes, values = np.array(rows).T
    starts, ends = np.minimum(one, other), np.maximum(one, other)
    (grid,) = peaks((starts, ends), lanes, [values], 64, 8)
    for (lane, at), peak in np.ndenumerate(grid):
        assert peak == values[(lanes == lane) & (starts < 8 * at + 8) & (ends >= 8 * at)].max(initial=0)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"request_rate": 2}, "memory bandwidth"),
        ({"request_rate": 0.1, "input_len": 8000, "output_len": 2}, "arithmetic"),
        ({"request_rate": 2, "step_time": "10ms"}, "steps that only decode."),
        ({"request_rate": 30, "max_num_seqs": 2}, "--max-num-seqs 2 are running"),
        ({"request_rate": 30, "num_blocks": 100, "block_size": 16}, "KV cache of 100 blocks"),
        ({"request_rate": 200, "max_num_batched_tokens": 128}, "--max-num-batched-tokens 128"),
        ({"request_rate": 10, "scheduler": "static"}, "the policies"),
        ({"request_rate": 30, "max_concurrency": 1}, "--max-concurrency 1"),
        ({"request_rate": 5, "input_len": "500-700", "max_model_len": 600}, "get no answer: the prompt is not shorter"),
        ({"request_rate": 5, "input_len": 700, "max_model_len": 600}, "100% of requests get no answer"),
        ({"request_rate": 10, "prefill_replicas": 1, "decode_replicas": 1, "kv_link_gb_s": 0.5}, "KV link"),
        ({"request_rate": 10, "fail_at": "2s", "retries": 3}, "a replica that is up"),
        ({"request_rate": 50, "replicas": 9}, "Requests hardly wait"),
        ({"request_rate": 12, "rate_limit": 10, "retries": 12}, "to try again"),
        ({"request_rate": 15, "input_len": 1024, "output_len": 256, "slo": "p99_ttft<50ms"}, "TTFT misses its limit"),
    ],
)
def test_the_sentence_names_the_limit_that_was_built_in_and_the_page_is_drawn(settings, words):
    assert words in find_bottleneck(RunRecords(simulate(num_prompts=200, **settings))).explanation
    assert run.draw(RunIndex(Path("runs")).contents(), View("run"))


def test_a_lone_decode_reads_each_weight_once_for_two_operations():
    ((_, flops, moved),) = RunRecords(simulate(num_prompts=1, input_len=1, output_len=3)).step_work
    # Llama-3.1-8B has 8.03 billion parameters, of which 0.525 are embeddings that are only looked up.
    assert (flops[-1], moved[-1]) == pytest.approx((2 * 7.505e9, 2 * 7.505e9), rel=0.002)


@pytest.mark.parametrize(
    "deployment",
    [
        {"model": "gpt-oss-120b", "input_len": 3000, "gpu": "h200"},
        {"model": "Mixtral-8x7B-v0.1", "replicas": 2, "enable_expert_parallel": True, "quantization": "fp8"},
        {"model": "Llama-3.1-70B", "tensor_parallel_size": 8},
        {"pipeline_parallel_size": 2, "quantization": "w4a16"},
    ],
)
def test_no_step_is_above_the_roof_and_the_best_are_near_it(deployment):
    *steps, roof = roofline_plot(RunRecords(simulate(request_rate=5, num_prompts=30, **deployment))).traces
    shares = np.concatenate([np.array(trace["y"]) / np.interp(trace["x"], roof["x"], roof["y"]) for trace in steps])
    assert 0.3 < shares.max() < 1


@pytest.mark.parametrize(
    "asked",
    [
        {"model": "mine/config.json"},
        {"gpu": "mine.yaml"},
        {"scheduler": "mine.py:Mine"},
        {"max_num_seqs": "1,2"},
        {"input_len": "--trace=x"},
        {"slo": "--out=x"},
    ],
)
def test_the_form_takes_no_path_and_no_flag(asked):
    with pytest.raises(InputError):
        form.validate(asked)
    assert form.validate({"trace": "x", "out": "y", "replicas": "2"}) == {"replicas": "2"}


def test_any_key_lost_or_spoilt_leaves_the_first_page_standing():
    whole = simulate(request_rate=5, num_prompts=40, slo="p99_e2e<1s")
    file = shutil.copytree(whole.path, Path("runs/edited")) / "run.json"
    listed = 0
    for section in ("summary", "config", "hardware"):
        for key in whole.info[section]:
            for change in ({}, {key: None}, {key: [{}]}):
                rest = {name: value for name, value in whole.info[section].items() if name != key}
                file.write_text(json.dumps(whole.info | {"created": "9", section: rest | change}))
                contents = RunIndex(Path("runs")).contents()
                assert whole.path.name in contents.runs
                assert curves.draw(contents, View())
                listed += "edited/run.json is damaged" in contents.damaged.get("edited", "")
    assert listed > 60


def test_a_file_name_stays_text_in_the_legend(tmp_path):
    for name in ("<b>x", "y"):
        simulate(trace=write_mooncake(tmp_path / name, [(0, 8, 2)]))
    figure = next(
        part for part in curves.chart(stored_curves(), View()) if part is not None and "figure" in part.className
    ).children.figure
    assert any("&lt;b&gt;x" in trace.get("name", "") for trace in figure["data"])


def test_no_figure_holds_a_folders_name_as_markup():
    for name in ("<b>x", "y"):
        simulate(request_rate=1, num_prompts=2).path.rename(Path("runs", name))
    figures = re.findall(r'class="plot">(.*?)</script>', report([Path("runs")])[0])
    assert figures
    assert not any("<b>" in json.dumps(json.loads(figure)) for figure in figures)


def test_a_sweep_on_the_terminal_ends_with_its_points_on_either_side_of_the_slo(capsys):
    out = run_cli(capsys, "sim", "--request-rate", "5,30,100", "--slo", "p99_ttft<1s").out
    above, below = ("".join(line.partition("|")[2] for line in half.splitlines()) for half in out.split("-- SLO"))
    assert (above.count("o"), below.count("o")) == (1, 2)
    assert "|" not in run_cli(capsys, "sim", "--request-rate", "5").out


@pytest.mark.parametrize("rate", [20, 150])
def test_an_outline_draws_the_same_as_all_the_steps(monkeypatch, rate):
    monkeypatch.setattr(tables, "FROM_ROWS", 0)
    monkeypatch.setattr(outline, "_SAMPLED_ROWS", 1500)
    monkeypatch.setattr(store, "_ROWS_PER_WRITE", 3000)
    run = simulate(request_rate=rate, num_prompts=8000, replicas=2, num_blocks=300, output_len="10-90")
    few = RunRecords(run)
    (run.path / "outline.parquet").unlink()
    whole = RunRecords(run)
    assert len(few.busy_ns) < 0.6 * len(whole.busy_ns)
    assert few.steps["weight"].sum() == pytest.approx(len(whole.busy_ns), rel=0.1)
    np.testing.assert_equal(*(over_time._series(records) for records in (few, whole)))
    assert re.sub(r"[0-9.]+", "", find_bottleneck(few).explanation) == re.sub(
        r"[0-9.]+", "", find_bottleneck(whole).explanation
    )
    steps, (from_ns, to_ns) = run.steps[run.steps.replica == 1], (whole.end_ns * 3 // 5, whole.end_ns * 2 // 3)
    around = store.read_steps_around(run, 1, from_ns, to_ns)["start_ns"]
    assert set(steps.start_ns[steps.start_ns.between(from_ns, to_ns)]) < set(around)
    assert len(around) < len(steps)
