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
_MIN_STEPS = 20
_REWEIGHTINGS = 6
_STEPS_PER_KNOT = 3
_SHORT_STEP_TOKENS = 64
# A step this many times slower than its prediction was interrupted, and counts as only this slow.
_STALL_FACTOR = 3


def fit_steps(steps: Mapping[str, NDArray[Any]]) -> tuple[StepTimes, dict[str, dict[str, float]]]:
    """Returns the fitted times, and their error on batch shapes that were left out in turn. Raises `InputError`."""
    tokens = steps["prefill_tokens"].astype(int) + steps["decode_tokens"]
    sampled = steps["prefill_samples"].astype(int) + steps["decode_tokens"]
    measured_ns = steps["duration_ns"].astype(float)
    if len(tokens) < _MIN_STEPS:
        raise InputError(f"--from: {len(tokens)} steps are too few to fit. Measure a longer run.")
    token_knots = _knots(tokens)
    sampled_knots = _knots(sampled)
    linear = np.column_stack([steps["decode_context"], steps["prefill_pairs"]]).astype(float)
    terms = np.hstack([_ramps(tokens, token_knots), _ramps(sampled, sampled_knots), linear])
    # Only short steps that sample nothing tell a step's fixed time from the LM head's. Without them it is all the
    # step's, or small chunks of prompts would seem nearly free.
    if np.count_nonzero((sampled == 0) & (tokens <= _SHORT_STEP_TOKENS)) < _STEPS_PER_KNOT:
        terms[:, len(token_knots)] = 0

    token_rises, sampled_rises, (context_ns, pair_ns) = np.split(_solve(terms, measured_ns), [len(token_knots), -2])
    times = StepTimes(
        tokens=_curve(token_knots, token_rises),
        sampled=_curve(sampled_knots, sampled_rises),
        context_token_ns=context_ns,
        prefill_pair_ns=pair_ns,
    )
    sizes = error_sizes(_held_out_errors(terms, measured_ns, np.column_stack([tokens, sampled])))
    if sizes is None:
        return times, {}
    return times, {"step_ms": sizes}


def _held_out_errors(terms: Floats, measured_ns: Floats, shapes: NDArray[Any]) -> list[float]:
    """Returns each step's relative error in a fit without its fold. Steps of one shape share a fold."""
    _, shape_ids = np.unique(shapes, axis=0, return_inverse=True)
    shape_ids = shape_ids.ravel()
    folds = np.random.default_rng(0).permutation(shape_ids.max() + 1)[shape_ids] % _FOLDS
    errors = []
    for fold in np.unique(folds):
        left_out = folds == fold
        if not left_out.all():
            predicted_ns = terms[left_out] @ _solve(terms[~left_out], measured_ns[~left_out])
            errors += (predicted_ns / measured_ns[left_out] - 1).tolist()
    return errors


def _curve(knots: list[int], rises_ns: Floats) -> list[tuple[int, float]]:
    return list(zip(knots, np.cumsum(rises_ns).round().tolist(), strict=True))


def _knots(sizes: NDArray[Any]) -> list[int]:
    """Returns the powers of two that enough steps lie near, and the largest size."""
    largest = max(1, int(sizes.max()))
    knots = []
    for power in range(largest.bit_length()):
        knot = 1 << power
        steps_near = np.count_nonzero((sizes > knot / 1.42) & (sizes < knot * 1.42))
        if 1.25 * knot < largest and steps_near >= _STEPS_PER_KNOT:
            knots.append(knot)
    return [*knots, largest]


def _ramps(sizes: NDArray[Any], knots: list[int]) -> Floats:
    """Returns how much of the rise up to each knot a size has. No rise is negative, so the curve never falls."""
    rises = [np.clip((sizes - low) / (high - low), 0, 1) for low, high in pairwise(knots)]
    return np.column_stack([sizes > 0, *rises]).astype(float)


def _solve(terms: Floats, measured_ns: Floats) -> Floats:
    """Solves least squares on the error relative to the prediction, which keeps the mean unbiased."""
    scale = np.maximum(terms.max(axis=0), 1)
    expected_ns = measured_ns
    for _ in range(_REWEIGHTINGS):
        target = np.minimum(measured_ns / expected_ns, _STALL_FACTOR)
        scaled_weights, _ = nnls(terms / scale / expected_ns[:, None], target, maxiter=10_000)
        weights = scaled_weights / scale
        expected_ns = np.maximum(terms @ weights, measured_ns.min() / 2)
    return np.asarray(weights)
