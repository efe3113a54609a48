"""A few of a long run's steps, from which its figures can be drawn in place of millions."""

import numpy as np
from numpy.typing import NDArray

from testbed.results.metrics.window import Table
from testbed.results.steps import stretch_ns

# A run with more rows of steps than this has an outline.
FROM_ROWS = 300_000
# A series over time has this many bins.
BINS = 400
_SAMPLED_ROWS = 50_000
# For each factor of e in a step's tokens and in its time.
_CELLS = 32


def bins_of(times_ns: NDArray[np.int64], end_ns: int, bins: int = BINS) -> NDArray[np.int64]:
    return np.clip((times_ns * (bins / end_ns)).astype(np.int64), 0, bins - 1)


def outline(all_steps: Table, rows: slice, end_ns: int) -> Table:
    """Of those rows: each bin's peaks, every preemption, a step of each size and speed, and a random sample.

    `weight` is how many rows one stands for in a sum, which is none unless it is of the sample.
    """
    steps = {name: column[rows].astype(np.int64) for name, column in all_steps.items()}
    busy_ns, each = (
        stretch_ns(steps["steps"], steps["duration_ns"], steps["growth_ns"]),
        len(all_steps["steps"]) / _SAMPLED_ROWS,
    )
    weights = each * (np.random.default_rng(rows.start).random(len(busy_ns)) * each < 1)
    first, last = bins_of(steps["start_ns"], end_ns), bins_of(steps["start_ns"] + busy_ns - 1, end_ns)
    kept = (weights > 0) | (last > first) | (np.diff(steps["total_preemptions"], prepend=-1) != 0)
    # Rows are in order of replica and time, so those of one bin follow each other.
    opens = np.diff(steps["replica"] * BINS + first, prepend=-1) != 0
    for name in ("waiting", "running", "used_blocks"):
        ranked = steps[name] * len(kept) + np.arange(len(kept))
        kept[np.maximum.reduceat(ranked, np.flatnonzero(opens)) % len(kept)] = True
    tokens = steps["prefill_tokens"] + steps["decode_tokens"]
    size, time = ((np.log1p(own) * _CELLS).astype(np.int64) for own in (tokens, busy_ns / steps["steps"]))
    kept[np.unique((size << 16 | time) * 2 + (steps["prefill_tokens"] > 0), return_index=True)[1]] = True
    return {name: column[kept | opens] for name, column in (steps | {"weight": weights}).items()}
