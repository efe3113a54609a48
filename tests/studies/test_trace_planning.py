"""Plans for traces that are long enough for short runs to take only their busiest stretch."""

import pytest

from testbed import plan_fleet, simulate
from testbed.config.settings import parse_settings
from testbed.studies.planning.report import remarks
from testbed.studies.planning.stretch import busiest_stretch
from testbed.workload.source import LoadSource
from tests.helpers import FIXED, write_mooncake

# A request with 5 tokens out takes 50 ms, so each replica serves 20 requests/s.
ENGINE = FIXED | {"max_num_seqs": 1, "max_num_batched_tokens": 512}


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr("testbed.studies.planning.stretch._MIN_REQUESTS", 100)
    monkeypatch.setattr("testbed.studies.planning.stretch._MIN_DURATION_S", 1)
    monkeypatch.setattr("testbed.studies.planning.sizing._TUNING_REQUESTS", 100)


def write_phases(tmp_path, *phases):
    """Each phase has so many requests, so many ms between arrivals, and so many requests in each arrival."""
    rows = []
    start_ms = 0
    for requests, gap_ms, at_once in phases:
        rows += [(start_ms + gap_ms * (index // at_once), 8, 5) for index in range(requests)]
        start_ms = rows[-1][0] + gap_ms
    return write_mooncake(tmp_path / "t.jsonl", rows)


def plan(trace, slo):
    return plan_fleet(trace=trace, slo=slo, serving="combined", **ENGINE).summary


def fewest_by_replays(trace, slo):
    return next(
        count for count in range(1, 9) if simulate(trace=trace, slo=slo, replicas=count, **ENGINE).summary["slo_met"]
    )


def test_the_stretch_is_where_work_arrives_the_fastest(tmp_path):
    trace = write_phases(tmp_path, (300, 100, 1), (100, 20, 1), (200, 100, 1))
    source = LoadSource(parse_settings("sim", {"trace": trace}))
    stretch = busiest_stretch(source, rate=10)
    assert stretch == {"first_request": 300, "requests": 100}
    # A second's requests would be most of the trace.
    assert busiest_stretch(source, rate=400) is None


def test_a_peak_that_the_slo_forgives_adds_no_replica(tmp_path):
    # The peak is 5% of the trace, and 30% of its stretch.
    trace = write_phases(tmp_path, (300, 200, 1), (30, 200, 3), (270, 200, 1))
    summary = plan(trace, "p90_ttft<20ms")
    assert summary["gpus"] == fewest_by_replays(trace, "p90_ttft<20ms") == 1
    assert summary["stretch"]["requests"] == 100
    assert any("busiest 100 requests" in line for line in remarks(summary))


def test_a_burst_outside_the_stretch_is_covered(tmp_path):
    trace = write_phases(tmp_path, (200, 60, 1), (200, 500, 1), (4, 500, 4), (196, 500, 1))
    summary = plan(trace, "max_ttft<20ms")
    assert summary["gpus"] == fewest_by_replays(trace, "max_ttft<20ms") == 4
    assert summary["slo_costs"]["looser"]["gpus"] == summary["slo_costs"]["tighter"]["gpus"] == 4


def test_the_advised_headroom_is_that_of_the_whole_trace(tmp_path):
    # One replica keeps up with the peak until the trace is twice as fast, however short the stretch is.
    trace = write_phases(tmp_path, (200, 400, 1), (200, 100, 1), (200, 400, 1))
    summary = plan(trace, "p90_ttft<500ms")
    capacity = simulate(trace=trace, slo="p90_ttft<500ms", find_capacity=True, **ENGINE).summary["capacity"]
    assert summary["gpus"] == 1
    assert 1 + summary["headroom"] == pytest.approx(capacity["speed_up"], rel=0.06)


def test_a_fleet_takes_a_smaller_budget_if_that_saves_replicas_on_bursts(tmp_path):
    # Four long prompts come at once, while earlier answers are still being written.
    rows = [(1000 * (index // 4), 4000, 300) for index in range(48)]
    trace = write_mooncake(tmp_path / "t.jsonl", rows)
    values = {"model": "Llama-3.1-8B-Instruct", "gpu": "h100", "tensor_parallel_size": 1, "trace": trace}
    values |= {"slo": "max_ttft<350ms,max_itl<90ms", "quantization": "none", "kv_cache_dtype": "auto"}
    answer = plan_fleet(**values, serving="combined", pipeline_parallel_size=1, model_error=0)
    assert answer.config["max_num_batched_tokens"] < 8192
    assert simulate(**answer.config).summary["slo_met"]
    assert not simulate(**values, replicas=answer.config["replicas"]).summary["slo_met"]
