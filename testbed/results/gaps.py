"""Gaps between tokens, worked out from the steps in which each request got them.

Requests that decode together share their gaps, so the work follows steps and requests, not tokens.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.results.distribution import Distribution
from testbed.results.steps import end_times_ns

Ints = NDArray[np.int64]
_BIN_WIDTH = math.log(1.001)
_LONGEST = np.iinfo(np.int64).max


class GapSketch:
    """Gaps, in bins 0.1% wide. A bin stands for the mean of its gaps, so the mean is exact."""

    def __init__(self) -> None:
        self._counts = np.zeros(0)
        self._sums = np.zeros(0)

    def add(self, gaps_ns: Ints, counts: Ints) -> None:
        bins = (np.log1p(gaps_ns) / _BIN_WIDTH).astype(np.intp)
        counted = np.bincount(bins, counts, len(self._counts)).astype(float)
        summed = np.bincount(bins, gaps_ns * counts, len(self._counts)).astype(float)
        counted[: len(self._counts)] += self._counts
        summed[: len(self._sums)] += self._sums
        self._counts, self._sums = counted, summed

    def distribution(self) -> Distribution:
        used = self._counts > 0
        return Distribution(self._sums[used] / self._counts[used], self._counts[used])


class TokenGaps:
    """The gaps of some requests of one replica.

    Request i has `streak_counts[i]` > 0 rows of `streaks`, each the first and last of some consecutive steps.
    A step that gives it several of its `tokens` makes gaps of no length.
    """

    def __init__(self, steps: dict[str, NDArray[Any]], streaks: Ints, streak_counts: Ints, tokens: Ints) -> None:
        first_step = int(streaks.min())
        ends_ns = end_times_ns(steps, first_step, int(streaks.max()))
        # Entry s is the gap from step s to the next, so a streak's gaps are a slice. The last is padding.
        self._step_gaps = np.diff(ends_ns, append=ends_ns[-1])
        self._streaks = streaks - first_step
        self._heads = np.cumsum(streak_counts) - streak_counts
        first_ns, last_ns = ends_ns[self._streaks].T
        # The wait before each streak that is not its request's first.
        self._stalls = first_ns - np.roll(last_ns, 1)
        self._stalled = np.ones(len(streaks), dtype=bool)
        self._stalled[self._heads] = False
        self._zeros = tokens - np.add.reduceat(streaks[:, 1] - streaks[:, 0] + 1, self._heads)
        self.first_token_ns: Ints = first_ns[self._heads]

    def add_to(self, sketch: GapSketch) -> None:
        size = len(self._step_gaps)
        first, last = self._streaks.T
        sketch.add(self._step_gaps, np.cumsum(np.bincount(first, None, size) - np.bincount(last, None, size)))
        stalls = self._stalls[self._stalled]
        sketch.add(np.append(stalls, 0), np.append(np.ones_like(stalls), self._zeros.sum()))

    def largest_ns(self) -> Ints:
        """-1 for a request with one token."""
        return self._reduce(np.maximum, lambda gaps: gaps, -1)

    def within(self, quantile: float, limit_ns: int) -> NDArray[np.bool_]:
        """Whether that quantile of each request's own gaps, if it has any, is within the limit."""
        count = self._reduce(np.add, np.ones_like, 0) + self._zeros
        under = self._reduce(np.add, lambda gaps: (gaps <= limit_ns).astype(np.int64), 0) + self._zeros
        # Only the two gaps on either side of the limit matter, and only if the quantile lies between them.
        below = self._reduce(np.maximum, lambda gaps: np.where(gaps <= limit_ns, gaps, 0), 0)
        above = self._reduce(np.minimum, lambda gaps: np.where(gaps > limit_ns, gaps, _LONGEST), _LONGEST)
        past_below = np.round((count - 1) * quantile, 6) - (under - 1)
        between = (under > 0) & (past_below < 1) & (below + past_below * (above - below) <= limit_ns)
        return (under == count) | ((under > 0) & (past_below <= 0)) | between

    def _reduce(self, operation: np.ufunc, value: Callable[[Ints], Ints], neutral: int) -> Ints:
        inner = operation.reduceat(value(self._step_gaps), self._streaks.ravel())[::2]
        inner[self._streaks[:, 0] == self._streaks[:, 1]] = neutral
        stalls = np.where(self._stalled, value(self._stalls), neutral)
        result: Ints = operation.reduceat(operation(inner, stalls), self._heads)
        return result
