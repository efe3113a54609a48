"""A few of a long run's steps, from which its figures can be drawn in place of millions."""

import numpy as np
from numpy.typing import NDArray

from testbed.results.steps import span_duration_ns
from testbed.results.table import Table

# A run with more rows of steps than this has an outline.
FROM_ROWS = 300_000
# A series over time has this many bins.
BINS = 400
_SAMPLED_ROWS = 50_000
# How finely steps are told apart: the cells for each factor of e in a step's tokens and in its time.
_CELLS = 32


def bins_of(times_ns: NDArray[np.int64], end_ns: int, bins: int = BINS) -> NDArray[np.int64]:
    """Returns the bin of each time, with equal bins from 0 to `end_ns`."""
    return np.clip((times_ns * (bins / end_ns)).astype(np.int64), 0, bins - 1)


def outline(all_steps: Table, rows: slice, end_ns: int) -> Table:
    """Picks from some rows each bin's peaks, every preemption, a step of each size and speed, and a random sample.

    The new column `weight` is how many rows one stands for in a sum, which is none unless it is in the sample.
    """
    steps = {name: column[rows].astype(np.int64) for name, column in all_steps.items()}
    busy_ns = span_duration_ns(steps["steps"], steps["duration_ns"], steps["growth_ns"])
    rows_per_sample = len(all_steps["steps"]) / _SAMPLED_ROWS
    sampled = np.random.default_rng(rows.start).random(len(busy_ns)) * rows_per_sample < 1
    steps["weight"] = np.where(sampled, rows_per_sample, 0.0)

    first_bin = bins_of(steps["start_ns"], end_ns)
    last_bin = bins_of(steps["start_ns"] + busy_ns - 1, end_ns)
    preempts = np.diff(steps["total_preemptions"], prepend=-1) != 0
    # Rows are in order of replica and time, so those of one bin follow each other.
    opens_bin = np.diff(steps["replica"] * BINS + first_bin, prepend=-1) != 0
    kept = sampled | (last_bin > first_bin) | preempts | opens_bin
    for name in ("waiting", "running", "used_blocks"):
        kept[_peak_rows(steps[name], np.flatnonzero(opens_bin))] = True
    kept[_one_row_of_each_kind(steps, busy_ns)] = True
    return {name: column[kept] for name, column in steps.items()}


def _peak_rows(values: NDArray[np.int64], bin_starts: NDArray[np.intp]) -> NDArray[np.int64]:
    """Returns the row of each bin's largest value."""
    # NumPy has no argmax by slice, so each value carries its row as a remainder.
    with_rows = values * len(values) + np.arange(len(values))
    return np.maximum.reduceat(with_rows, bin_starts) % len(values)


def _one_row_of_each_kind(steps: Table, busy_ns: NDArray[np.int64]) -> NDArray[np.intp]:
    """Returns a row for each combination of a step's size, its time, and whether it has prompt tokens."""
    tokens = steps["prefill_tokens"] + steps["decode_tokens"]
    size_cell = (np.log1p(tokens) * _CELLS).astype(np.int64)
    time_cell = (np.log1p(busy_ns / steps["steps"]) * _CELLS).astype(np.int64)
    kinds = (size_cell << 16 | time_cell) * 2 + (steps["prefill_tokens"] > 0)
    _, first_rows = np.unique(kinds, return_index=True)
    return first_rows
