"""Figures against numpy on token times written out in full."""

import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from testbed import InputError, simulate
from testbed.config.slo import Slo, parse_slos
from testbed.policy.core.output import DecodeSpan
from testbed.results.metrics.distribution import Distribution
from testbed.results.metrics.gaps import GapSketch, TokenGaps
from testbed.results.steps import StepLog
from tests.helpers import FIXED, MS


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(1, 5)), min_size=1), st.floats(0, 1))
def test_weighted_quantiles_interpolate_as_numpy_does(pairs, quantile):
    values, counts = zip(*pairs, strict=True)
    spelled_out = np.repeat(values, counts)
    assert Distribution(values, counts).statistic(quantile) == pytest.approx(
        np.quantile(spelled_out, quantile), abs=1e-3
    )
    assert Distribution(values, counts).statistic(None) == pytest.approx(spelled_out.mean())


def test_misses_are_infinitely_late():
    sample = Distribution(range(99)).with_misses(2)
    assert (sample.statistic(0.5), sample.statistic(0.99), sample.statistic(None)) == (50, math.inf, math.inf)


@pytest.mark.parametrize("seed", range(30))
def test_gaps_from_streaks_equal_gaps_from_token_times(seed):
    rng = random.Random(seed)
    log, ends, now = StepLog(), [], 0
    for _ in range(12):
        now += rng.choice([0, 0, 5 * MS])
        steps, duration, growth = rng.randint(1, 8), rng.randint(MS, 9 * MS), rng.randint(0, MS)
        log.add_span(DecodeSpan(steps, 1, 1, (0, 0)), now, steps, duration, growth, (0, 0, 0, 0))
        ends += [now := now + duration + i * growth for i in range(steps)]
    cuts = [sorted(rng.sample(range(len(ends)), 2 * rng.randint(1, 3))) for _ in range(10)]
    streaks = [[(a, rng.choice([a, b])) for a, b in zip(cut[::2], cut[1::2], strict=True)] for cut in cuts]
    request_gaps = [np.diff([ends[step] for a, b in request for step in range(a, b + 1)]) for request in streaks]

    tokens = np.array([sum(last - first + 1 for first, last in request) for request in streaks])
    gaps = TokenGaps(log.table(), np.concatenate(streaks), np.array([len(request) for request in streaks]), tokens)
    assert gaps.first_token_ns.tolist() == [ends[request[0][0]] for request in streaks]
    assert gaps.largest_ns().tolist() == [max(values, default=-1) for values in request_gaps]
    for quantile in (0.5, 0.9, 0.99, 1):
        for limit in (4 * MS, 9 * MS, 30 * MS):
            expected = [not len(values) or np.quantile(values, quantile) <= limit for values in request_gaps]
            assert gaps.within(quantile, limit).tolist() == expected
    gaps.add_to(sketch := GapSketch(np.zeros(15)))
    pooled = np.concatenate(request_gaps)
    assert len(sketch.distribution()) == len(pooled)
    assert sketch.distribution().statistic(None) == pytest.approx(pooled.mean())
    assert sketch.distribution().statistic(0.9) == pytest.approx(np.quantile(pooled, 0.9), rel=0.001)


@pytest.mark.parametrize(
    ("slo", "met", "good"),
    [
        ("mean_e2e<235ms", True, 1),
        ("p99_e2e<235ms", False, 1),
        ("max_e2e<310ms", True, 2),
        ("p50_itl<10ms", True, 2),
        ("max_itl<100ms", False, 1),
        ("mean_itl<15ms", True, 1),
        ("p99_tpot<15ms", False, 1),
        ("max_ttft<10ms,max_e2e<100ms", False, 0),
    ],
)
def test_an_slo_is_met_by_its_statistic_but_a_request_is_good_by_its_own_latency(slo, met, good):
    """One request ends at 160 ms. The other has one gap of 160 ms, and ends at 310 ms."""
    load = {"input_len": 32, "output_len": 16, "num_prompts": 2}
    summary = simulate(**FIXED, **load, num_blocks=4, enable_prefix_caching=False, slo=slo).summary
    assert summary["slo_met"] is met
    assert summary["request_goodput"] == pytest.approx(good / 0.31)


@pytest.mark.parametrize("text", ["p99_e2e<500ms", "p99_e2e:500ms", " P99_E2EL <= 0.5 s", "p99_e2e<500000us"])
def test_spellings_of_one_slo(text):
    assert parse_slos([text]) == (Slo("p99", "e2e", 500 * MS),)


@given(st.text() | st.from_regex(r"(p[0-9.]{0,5}|mean)_(ttft|x)[<:>][-0-9.e]{0,6}(ms|s|h|)", fullmatch=True))
def test_any_text_is_an_slo_or_a_clear_error(text):
    try:
        (slo,) = parse_slos([text])
    except InputError as error:
        assert str(error).startswith("--slo")
    else:
        assert parse_slos([str(slo)]) == (slo,)
