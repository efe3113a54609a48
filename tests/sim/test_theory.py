"""The simulator against queueing theory."""

import math

import numpy as np
import pytest

from testbed import simulate
from tests.helpers import FIXED


@pytest.mark.parametrize("load", [0.3, 0.7])
def test_one_sequence_at_a_time_is_an_md1_queue(load):
    service_s = 0.05
    rate = load / service_s
    run = simulate(**FIXED, max_num_seqs=1, input_len=8, output_len=5, request_rate=rate, num_prompts=40_000)
    waits_s = (run.requests.admitted_ns - run.requests.due_ns) / 1e9
    # Pollaczek and Khinchine's mean, and Erlang's distribution at 0 and at one service time.
    assert waits_s.mean() == pytest.approx(load * service_s / (2 * (1 - load)), rel=0.05)
    assert (waits_s == 0).mean() == pytest.approx(1 - load, abs=0.01)
    assert (waits_s <= service_s).mean() == pytest.approx((1 - load) * math.exp(load), abs=0.015)
    assert run.summary["steady"] is True


def test_each_wait_follows_lindleys_recursion_exactly():
    run = simulate(**FIXED, max_num_seqs=1, input_len=8, output_len=5, request_rate=18, num_prompts=2000)
    free_ns = 0
    for due_ns, finish_ns in zip(run.requests.due_ns, run.requests.finish_ns, strict=True):
        free_ns = max(free_ns, due_ns) + 50_000_000
        assert finish_ns == free_ns


def test_littles_law_links_the_engines_counts_to_the_clients_latencies():
    run = simulate(**FIXED, max_num_seqs=12, input_len=64, output_len=100, request_rate=10, num_prompts=5000)
    steps, summary = run.steps, run.summary
    time_in_engine_s = ((steps.running + steps.waiting) * steps.steps * steps.duration_ns).sum() / 1e9
    # The engine counts a request only from the first step after it arrives.
    expected = summary["request_throughput"] * summary["mean_e2el_ms"] / 1000
    assert time_in_engine_s / summary["duration"] == pytest.approx(expected, rel=0.01)
    assert steps.waiting.max() > 0


def test_littles_law_holds_in_a_closed_loop_with_the_cost_model():
    summary = simulate(max_concurrency=16, num_prompts=3200, replicas=2, out=None).summary
    assert summary["request_throughput"] * summary["mean_e2el_ms"] / 1000 == pytest.approx(16, rel=0.01)


def test_a_seed_fixes_the_stored_bytes():
    runs = [simulate(request_rate=30, num_prompts=500, replicas=2, seed=seed) for seed in (3, 3, 4)]
    for table in ("requests", "steps", "gaps"):
        first, again, other = ((run.path / f"{table}.parquet").read_bytes() for run in runs)
        assert first == again != other


@pytest.mark.parametrize("shape", [0.25, 1, 4])
def test_arrival_gaps_are_gamma(shape):
    run = simulate(**FIXED, output_len=1, request_rate=5, burstiness=shape, num_prompts=20_000)
    gaps_s = np.diff(run.requests.due_ns) / 1e9
    assert gaps_s.mean() == pytest.approx(0.2, rel=0.04)
    assert gaps_s.std() / gaps_s.mean() == pytest.approx(shape**-0.5, rel=0.04)


@pytest.mark.parametrize(("rate", "count", "steady"), [(14, 5000, True), (22, 5000, False), (14, 50, None)])
def test_steady_tells_a_stable_queue_from_a_growing_one(rate, count, steady):
    run = simulate(**FIXED, max_num_seqs=1, output_len=5, request_rate=rate, num_prompts=count)
    assert run.summary["steady"] is steady


def test_an_engine_that_is_still_filling_is_not_called_overloaded():
    run = simulate(**FIXED, input_len=8, output_len=1000, request_rate=20, num_prompts=300)
    assert run.summary["steady"] is None
