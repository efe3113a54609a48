"""Speculation's proposer takes memory from the pool, and time for each prompt."""

import pytest

from testbed import simulate

# Of Llama-3.1-8B.
LAYER_BYTES, HEAD_BYTES, SQUARE_BYTES = 2 * 218_103_808, 2 * 128_256 * 4096, 2 * 4096**2


@pytest.mark.parametrize(
    ("config", "weight_bytes", "share"),
    [
        ("method=ngram draft_cost=0.2", 0, 0),
        ("draft_cost=0.25", 0.25 * (32 * LAYER_BYTES + HEAD_BYTES), 0.25),
        ("method=eagle", LAYER_BYTES + 2 * SQUARE_BYTES, 1 / 32),
        ("method=medusa", 3 * (HEAD_BYTES + SQUARE_BYTES), 0),
    ],
)
def test_a_proposer_shrinks_the_pool_and_delays_the_first_token(config, weight_bytes, share):
    configs = [None, f"{config} num_speculative_tokens=3 acceptance_rate=0.5"]
    load = {"num_prompts": 1, "input_len": 8000, "output_len": 1, "block_size": 16, "async_scheduling": False}
    plain, drafted = (run.summary for run in simulate(speculative_config=configs, **load, out=None))
    blocks = (plain["num_blocks"] - weight_bytes / 2**21) / (1 + share)
    assert drafted["num_blocks"] == pytest.approx(blocks, abs=1)
    # The front end's time does not grow.
    assert drafted["mean_ttft_ms"] / plain["mean_ttft_ms"] - 1 == pytest.approx(share, rel=0.2)
