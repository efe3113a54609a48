"""Gaps between tokens, worked out from the steps in which each request got them.

Requests that decode together share their gaps, so the work follows steps and requests, not tokens.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from testbed.results.metrics.distribution import Distribution
from testbed.results.metrics.intervals import SEGMENTS
from testbed.results.steps import end_times_ns

Ints = NDArray[np.int64]
_BIN_WIDTH = math.log(1.001)
_BINS_IN_A_WIDE_ONE = 16
_LONGEST = np.iinfo(np.int64).max


class GapSketch:
    """Gaps, in bins 0.1% wide. A bin stands for the mean of its gaps, so the mean is exact.

    For intervals it also counts each segment of the run by itself, in wider bins.
    """

    def __init__(self, segment_edges_ns: NDArray[Any]) -> None:
        self._edges_ns = segment_edges_ns
        self._counts, self._sums = np.zeros(0), np.zeros(0)
        self._segment_counts, self._segment_sums = np.zeros(0), np.zeros(SEGMENTS)

    @classmethod
    def joined(cls, sketches: Sequence["GapSketch"]) -> "GapSketch":
        whole = cls(sketches[0]._edges_ns)
        for name in ("_counts", "_sums", "_segment_counts", "_segment_sums"):
            setattr(whole, name, reduce(_padded_sum, (getattr(sketch, name) for sketch in sketches)))
        return whole

    def add(self, gaps_ns: Ints, counts: Ints, times_ns: Ints) -> None:
        bins, totals_ns = (np.log1p(gaps_ns) / _BIN_WIDTH).astype(np.intp), gaps_ns * counts
        segments = np.searchsorted(self._edges_ns, times_ns, "right")
        self._counts = _padded_sum(self._counts, np.bincount(bins, counts))
        self._sums = _padded_sum(self._sums, np.bincount(bins, totals_ns))
        cells = bins // _BINS_IN_A_WIDE_ONE * SEGMENTS + segments
        self._segment_counts = _padded_sum(self._segment_counts, np.bincount(cells, counts))
        self._segment_sums = self._segment_sums + np.bincount(segments, totals_ns, SEGMENTS)

    def distribution(self) -> Distribution:
        used = self._counts > 0
        return Distribution(self._sums[used] / self._counts[used], self._counts[used])

    def by_segment(self, above_ns: float | None) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each segment's sum of gaps, or its count of those above about `above_ns`, and its count of all."""
        cells = np.pad(self._segment_counts, (0, -len(self._segment_counts) % SEGMENTS)).reshape(-1, SEGMENTS)
        if above_ns is None:
            return self._segment_sums, cells.sum(axis=0)
        first = round(math.log1p(min(above_ns, _LONGEST)) / _BIN_WIDTH / _BINS_IN_A_WIDE_ONE)
        return cells[first:].sum(axis=0), cells.sum(axis=0)


def _padded_sum(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    short, long = sorted((first, second), key=len)
    total = long.astype(float)
    total[: len(short)] += short
    return total


class TokenGaps:
    """The gaps of some requests of one replica.

    Request i has `streak_counts[i]` > 0 rows of `streaks`, each the first and last of some consecutive steps.
    A step that gives it several of its `tokens` makes gaps of no length.
    """

    def __init__(self, steps: dict[str, NDArray[Any]], streaks: Ints, streak_counts: Ints, tokens: Ints) -> None:
        first_step = int(streaks.min())
        self._ends_ns = ends_ns = end_times_ns(steps, first_step, int(streaks.max()))
        # Entry s is the gap from step s to the next, so a streak's gaps are a slice. The last is padding.
        self._step_gaps = np.diff(ends_ns, append=ends_ns[-1]).clip(0)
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
        shared = np.cumsum(np.bincount(first, None, size) - np.bincount(last, None, size))
        stalls, stall_ends_ns = self._stalls[self._stalled], self._ends_ns[first[self._stalled]]
        sketch.add(
            np.concatenate([self._step_gaps, stalls, np.zeros_like(self._zeros)]),
            np.concatenate([shared, np.ones_like(stalls), self._zeros]),
            np.concatenate([self._ends_ns, stall_ends_ns, self.first_token_ns]),
        )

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
