"""The arithmetic behind the figures for the engine on a CPU."""

import pytest

import testbed
from experiments.benchmarks import engine_capacity, engine_speed
from experiments.benchmarks.engine_capacity import BUDGETS, ITL, LIMITS_MS, TTFT
from experiments.benchmarks.engine_speed import Load

SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}
SMOLLM2_PARAMETERS = 134_515_008


def test_a_token_with_little_context_needs_two_flops_for_each_parameter():
    flops = engine_speed.needed_flops(SMOLLM2, Load(requests=3, input_len=1, output_len=2))
    assert flops == pytest.approx(3 * 2 * 2 * SMOLLM2_PARAMETERS, rel=1e-3)


def test_a_ratio_is_the_median_of_the_rounds_and_not_that_of_the_best():
    rates = {"testbed": {"Batch": [100, 300, 120]}, "vllm": {"Batch": [50, 100, 120]}}
    assert engine_speed.cell(rates, "vllm", "Batch") == "100 (2.00; 1.00 to 3.00)"


def test_capacity_is_that_of_the_best_budget_that_meets_the_limit_on_itl(monkeypatch):
    class Run:
        """A server whose capacity in requests a second is its budget, and whose largest budget breaks the ITL limit."""

        def __init__(self, url, num_prompts, request_rate=1.0, **_):
            budget = int(url)
            self.summary = {
                TTFT: LIMITS_MS[TTFT] * (request_rate / budget) ** 2,
                ITL: LIMITS_MS[ITL] * (2 if budget == BUDGETS[-1] else 0.1),
                "completed": num_prompts,
                "request_throughput": budget,
                "good_share": 1.0,
            }

    monkeypatch.setattr(testbed, "benchmark", Run)
    engine = engine_capacity.Engine("made up", {budget: str(budget) for budget in BUDGETS}, num_prompts=4)
    engine.tune()
    assert engine.budget == BUDGETS[-2]
    assert engine_capacity.capacities([engine], seed=1) == [pytest.approx(BUDGETS[-2])]
