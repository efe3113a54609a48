"""`testbed advise` on prefill and decode servers."""

import pytest

import testbed
from testbed.errors import InputError
from tests.studies.metrics_pages import write_pages_of_sides

# A replica's pool holds one request. So a decode replica serves 20 a second, in 5 steps of 10 ms each.
FLEET = {"prefill_replicas": 2, "decode_replicas": 1, "num_blocks": 2, "async_scheduling": False, "out": None}
LOAD = {"input_len": 100, "output_len": 5, "num_prompts": 50, "step_time": "10ms"}


@pytest.fixture(scope="module")
def run():
    return testbed.simulate(request_rate=8, **FLEET, **LOAD)


def advise(pages, **settings):
    given = {"step_time": "8ms", "slo": "p90_ttft<500ms", "num_prompts": 60, **FLEET, **pages, **settings}
    return testbed.advise_deployment(**given).summary


def test_a_replica_moves_to_the_side_that_limits(tmp_path, run):
    summary = advise(write_pages_of_sides(run, tmp_path, prefill_ms=10))
    assert summary["matches"], summary["differences"]
    assert summary["observed"]["mean_ttft_ms"] == pytest.approx(run.summary["mean_ttft_ms"])
    assert summary["corrections"]["step"] == pytest.approx(10 / 8, rel=0.05)
    low_ms, high_ms = summary["slos"][0]["observed_ms"]
    assert low_ms <= run.requests.ttft_ms.quantile(0.9) <= high_ms
    assert summary["baseline"]["capacity"]["rate"] == pytest.approx(20, rel=0.2)
    assert (summary["limited_by"]["side"], summary["limited_by"]["resource"]) == ("decode", "kv_cache")
    assert summary["changes"] == {"prefill_replicas": {"from": 2, "to": 1}, "decode_replicas": {"from": 1, "to": 2}}
    low, high = summary["gain"]["range"]
    assert 0 < low < 1 < high
    assert (summary["config"]["prefill_replicas"], summary["config"]["decode_replicas"]) == (1, 2)


def test_a_transfer_that_is_slower_than_simulated_gets_no_advice(tmp_path, run):
    summary = advise(write_pages_of_sides(run, tmp_path, prefill_ms=10, late_kv_ms=200))
    assert (summary["matches"], summary["config"]) == (False, None)
    assert any("--kv-link-gb-s" in cause for cause in summary["likely_causes"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"decode_replicas": 3}, "--prefill-replicas 2 --decode-replicas 1"),
        ({"prefill_replicas": None, "decode_replicas": None}, "--prefill-replicas 2"),
        ({"engine": "sglang"}, "with --engine sglang"),
        ({"step_time": None}, "Give --gpu"),
        ({"autoscale": "queue"}, "fixed size"),
    ],
)
def test_a_fleet_that_cannot_be_matched_is_refused(tmp_path, run, settings, words):
    with pytest.raises(InputError, match=words):
        advise(write_pages_of_sides(run, tmp_path, prefill_ms=10), **settings)


def test_the_decode_sides_metrics_alone_are_refused(tmp_path, run):
    pages = write_pages_of_sides(run, tmp_path, prefill_ms=10)
    with pytest.raises(InputError, match="lack one side"):
        advise(pages, metrics=pages["metrics"][2:])
