"""Samples with weights, so that millions of equal gaps are one entry."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Distribution:
    """Sorted values, each with a count. A value may be infinite, for a request that never finished."""

    def __init__(self, values: ArrayLike, counts: ArrayLike | None = None) -> None:
        values = np.asarray(values, dtype=np.float64)
        if counts is None:
            values = np.sort(values)
            counts = np.ones(len(values), dtype=np.int64)
        else:
            counts = np.asarray(counts, dtype=np.int64)
            present = np.flatnonzero(counts)
            ascending = present[np.argsort(values[present])]
            values = values[ascending]
            counts = counts[ascending]
        self.values: NDArray[np.float64] = values
        self.counts: NDArray[np.int64] = counts
        self._ranks = np.cumsum(self.counts)

    def __len__(self) -> int:
        if not len(self._ranks):
            return 0
        return int(self._ranks[-1])

    def with_misses(self, count: int) -> "Distribution":
        """Returns the distribution with `count` infinite values added."""
        if not count:
            return self
        return Distribution(np.append(self.values, math.inf), np.append(self.counts, count))

    def statistic(self, quantile: float | None) -> float | None:
        """Returns a quantile, interpolated linearly, or for None the mean. Returns None if there are no samples."""
        if not len(self):
            return None
        if quantile is None:
            return float(np.sum(self.values * self.counts)) / len(self)
        position = round((len(self) - 1) * quantile, 6)
        low, high = self.values[np.searchsorted(self._ranks, [math.floor(position), math.ceil(position)], "right")]
        # Interpolating between two infinite values would give NaN.
        if low == high:
            return float(low)
        return float(low + (high - low) * (position % 1))
