"""Samples with weights, so that millions of equal gaps are one entry."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Distribution:
    """Values may be infinite, for requests that never finished."""

    def __init__(self, values: ArrayLike, counts: ArrayLike | None = None) -> None:
        values = np.asarray(values, dtype=np.float64)
        if counts is None:
            values, counts = np.sort(values), np.ones(len(values), dtype=np.int64)
        else:
            counts = np.asarray(counts, dtype=np.int64)
            order = np.flatnonzero(counts)
            order = order[np.argsort(values[order])]
            values, counts = values[order], counts[order]
        self.values: NDArray[np.float64] = values
        self.counts: NDArray[np.int64] = counts
        self._ranks = np.cumsum(self.counts)

    def __len__(self) -> int:
        return int(self._ranks[-1]) if len(self._ranks) else 0

    def with_misses(self, count: int) -> "Distribution":
        return Distribution(np.append(self.values, math.inf), np.append(self.counts, count)) if count else self

    def statistic(self, quantile: float | None) -> float | None:
        """A quantile, interpolated linearly, or for None the mean. It is None if there are no samples."""
        if not len(self):
            return None
        if quantile is None:
            return float(np.sum(self.values * self.counts)) / len(self)
        position = round((len(self) - 1) * quantile, 6)
        low, high = self.values[np.searchsorted(self._ranks, [math.floor(position), math.ceil(position)], "right")]
        return float(low if low == high else low + (high - low) * (position % 1))
