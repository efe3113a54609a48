"""Fits a profile's parameters so that simulating some measured runs gives what was measured."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.cost.profile import Profile
from testbed.errors import InputError
from testbed.interop.importers.measurements import Measurement
from testbed.studies.calibration.prediction import Figures, predict

# Applies a function to each of some items, lazily and in order.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
# Fewer simulations than this take less time than starting a worker for them.
SIMULATIONS_PER_WORKER = 20

# The fitted parameters, by name.
Values = dict[str, float]
Floats = NDArray[np.float64]
# The figures that are fitted, and by how much the logarithm of each differs between like runs.
NOISE = {"mean_tpot_ms": 0.05, "mean_ttft_ms": 0.15, "output_throughput": 0.05}
# The widest step in a parameter's logarithm that a slope is taken over, and the furthest that it moves at a time.
_MAX_SLOPE_STEP = 0.4
_MAX_MOVE = 1.5
_REWEIGHTINGS = 50


def try_predict(measurement: Measurement, profile: Profile | None = None) -> Figures | InputError:
    """Returns a measurement's prediction, or why it cannot be simulated."""
    try:
        return predict(measurement, profile)
    except InputError as error:
        return error


class Fit:
    """Fits parameters by Gauss-Newton on their logarithms, with a robust loss and a prior on each.

    Runs of one group err alike, so a group of n runs counts as the square root of n.
    """

    def __init__(
        self,
        measurements: Sequence[Measurement],
        groups: Sequence[Hashable],
        priors: Mapping[str, tuple[float, float]],
        make_profile: Callable[[Values], Profile],
        mapper: Mapper,
    ) -> None:
        """`priors` gives each parameter's likely value, and the standard deviation of its logarithm."""
        self._measurements = measurements
        self._names = list(priors)
        self._make_profile = make_profile
        self._map = mapper
        values, self._spreads = np.array(list(priors.values())).T
        self._prior = self._point = np.log(values)
        sizes = Counter(groups)
        self._weights = np.array([sizes[group] ** -0.5 for group in groups])
        self._errors = self._simulate(self._point)
        self._slopes = np.zeros((*self._errors.shape, len(priors)))

    def differentiate(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Finds each figure's slope in each parameter. The steps are wide, because simulations are noisy."""
        for index, spread in enumerate(self._spreads):
            step = np.zeros(len(self._names))
            step[index] = min(_MAX_SLOPE_STEP, spread)
            self._slopes[..., index] = np.nan_to_num((self._simulate(self._point + step) - self._errors) / step[index])
            on_progress()

    def improve(self) -> None:
        """Moves towards the optimum that the slopes point to, by half as far if all the way is worse."""
        target = self._solve(np.ones(len(self._measurements), dtype=bool))
        for share in (1, 0.5, 0.25):
            point = self._point + share * np.clip(target - self._point, -_MAX_MOVE, _MAX_MOVE)
            errors = self._simulate(point)
            if self._loss(point, errors) < self._loss(self._point, self._errors):
                self._point = point
                self._errors = errors
                return

    @property
    def has_data(self) -> bool:
        return not np.isnan(self._errors).all()

    @property
    def values(self) -> Values:
        return self._named(self._point)

    def without(self, left_out: Sequence[bool]) -> Values:
        """Returns the parameters that the other runs alone give, taking their response as linear around the fit."""
        return self._named(self._solve(~np.array(left_out)))

    def _named(self, point: Floats) -> Values:
        return {name: float(f"{value:.4g}") for name, value in zip(self._names, np.exp(point), strict=True)}

    def _simulate(self, point: Floats) -> Floats:
        """Returns each figure's error in units of its noise, or NaN where there is none."""
        simulate = partial(try_predict, profile=self._make_profile(self._named(point)))
        errors = np.full((len(self._measurements), len(NOISE)), np.nan)
        for row, figures in enumerate(self._map(simulate, self._measurements)):
            if isinstance(figures, InputError):
                continue
            measured = self._measurements[row].measured
            for column, (key, noise) in enumerate(NOISE.items()):
                # Where TPOT was measured, throughput only repeats it or the offered load.
                redundant = key == "output_throughput" and "mean_tpot_ms" in measured
                predicted = figures[key]
                if predicted and key in measured and not redundant:
                    errors[row, column] = math.log(predicted / measured[key]) / noise
        return errors

    def _loss(self, point: Floats, errors: Floats) -> float:
        """Returns the pseudo-Huber loss of the errors, plus the distance from the prior."""
        misfit = np.nansum(self._weights[:, None] * 2 * (np.sqrt(1 + errors**2) - 1))
        return float(misfit + np.sum(((point - self._prior) / self._spreads) ** 2))

    def _solve(self, rows: NDArray[np.bool_]) -> Floats:
        """Returns the optimum for the runs in `rows`, by reweighted least squares on the slopes."""
        used = rows[:, None] & ~np.isnan(self._errors)
        slopes = self._slopes[used]
        errors = self._errors[used]
        weights = np.broadcast_to(self._weights[:, None], used.shape)[used]
        # A run on the edge of overload jumps with any change, and would otherwise steer the fit.
        jumps = np.linalg.norm(slopes * np.minimum(_MAX_SLOPE_STEP, self._spreads), axis=1)
        weights = weights / np.maximum(1, jumps / 8) ** 2
        precision = np.diag(self._spreads**-2.0)
        move = np.zeros(len(self._names))
        for _ in range(_REWEIGHTINGS):
            weighted = slopes.T * (weights / np.sqrt(1 + (errors + slopes @ move) ** 2))
            gradient = weighted @ errors + precision @ (self._point - self._prior)
            move = -np.linalg.solve(weighted @ slopes + precision, gradient)
        return self._point + move
