"""Fits a device's step times to steps that the real engine took."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from testbed.cost.profile import StepTimes
from testbed.errors import InputError
from testbed.studies.validation.serving_checks import error_sizes

Floats = NDArray[np.float64]
_FOLDS = 5
_FEWEST_STEPS = 20
_STEPS_PER_KNOT = 3
_SHORT_STEP_TOKENS = 64
# A step this many times slower than its prediction was interrupted, and counts as only this slow.
_STALL = 3


def fit_steps(steps: Mapping[str, NDArray[Any]]) -> tuple[StepTimes, dict[str, dict[str, float]]]:
    """The fitted times, and their error on batch shapes that were left out in turn."""
    tokens = steps["prefill_tokens"].astype(int) + steps["decode_tokens"]
    sampled = steps["prefill_samples"].astype(int) + steps["decode_tokens"]
    measured_ns = steps["duration_ns"].astype(float)
    if len(tokens) < _FEWEST_STEPS:
        raise InputError(f"--from: {len(tokens)} steps are too few to fit. Measure a longer run.")
    token_knots, sampled_knots = _knots(tokens), _knots(sampled)
    linear = np.column_stack([steps["decode_context"], steps["prefill_pairs"]]).astype(float)
    terms = np.hstack([_ramps(tokens, token_knots), _ramps(sampled, sampled_knots), linear])
    # Only short steps that sample nothing tell a step's own fixed time from the LM head's. Without them it is all the
    # step's, or small pieces of prompts would seem nearly free.
    if np.count_nonzero((sampled == 0) & (tokens <= _SHORT_STEP_TOKENS)) < _STEPS_PER_KNOT:
        terms[:, len(token_knots)] = 0

    shapes = np.unique(np.column_stack([tokens, sampled]), axis=0, return_inverse=True)[1].ravel()
    folds = np.random.default_rng(0).permutation(shapes.max() + 1)[shapes] % _FOLDS
    errors = []
    for fold in np.unique(folds):
        if (left_out := folds == fold).sum() < len(folds):
            predicted_ns = terms[left_out] @ _solve(terms[~left_out], measured_ns[~left_out])
            errors += (predicted_ns / measured_ns[left_out] - 1).tolist()

    rises, sampled_rises, (context_ns, pair_ns) = np.split(_solve(terms, measured_ns), [len(token_knots), -2])
    times = StepTimes(
        tokens=list(zip(token_knots, np.cumsum(rises).round().tolist(), strict=True)),
        sampled=list(zip(sampled_knots, np.cumsum(sampled_rises).round().tolist(), strict=True)),
        context_token_ns=context_ns,
        prefill_pair_ns=pair_ns,
    )
    return times, {"step_ms": sizes} if (sizes := error_sizes(errors)) else {}


def _knots(sizes: NDArray[Any]) -> list[int]:
    """The powers of two that enough steps lie near, and the largest size."""
    most = max(1, int(sizes.max()))
    powers = [1 << power for power in range(most.bit_length()) if 1.25 * (1 << power) < most]
    near = [np.count_nonzero((sizes > knot / 1.42) & (sizes < knot * 1.42)) for knot in powers]
    return [*(knot for knot, count in zip(powers, near, strict=True) if count >= _STEPS_PER_KNOT), most]


def _ramps(sizes: NDArray[Any], knots: list[int]) -> Floats:
    """How much of the rise up to each knot a size has. No rise is negative, so the curve never falls."""
    rises = [np.clip((sizes - low) / (high - low), 0, 1) for low, high in pairwise(knots)]
    return np.column_stack([sizes > 0, *rises]).astype(float)


def _solve(terms: Floats, measured_ns: Floats) -> Floats:
    """Least squares on the error relative to the prediction, which keeps the mean unbiased."""
    scale = np.maximum(terms.max(axis=0), 1)
    expected_ns = measured_ns
    for _ in range(6):
        target = np.minimum(measured_ns / expected_ns, _STALL)
        weights = nnls(terms / scale / expected_ns[:, None], target, maxiter=10_000)[0] / scale
        expected_ns = np.maximum(terms @ weights, measured_ns.min() / 2)
    return np.asarray(weights)
