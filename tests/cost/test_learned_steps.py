import numpy as np
import pytest

from testbed.cost.learned_steps import LearnedSteps
from testbed.policy.predictor import Batch


@pytest.mark.parametrize("noise", [0, 0.15])
def test_nine_steps_in_ten_end_within_the_prediction_and_its_overrun(noise):
    rng, learned, within = np.random.default_rng(0), LearnedSteps(), []
    for _ in range(1000):
        plan = Batch(4, 400).plus(0, int(rng.integers(20, 200))).as_plan(0)
        duration_ns = round((10 + plan.tokens) * 1e6 * rng.lognormal(0, noise))
        within.append(duration_ns <= 1.001 * learned.step_ns(plan) * learned.overrun())
        learned.observe(plan, duration_ns)
    assert np.mean(within[200:]) == pytest.approx(0.9 if noise else 1, abs=0.03)
    assert (learned.overrun() > 1.1) == bool(noise)
