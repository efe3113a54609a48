"""How long whole batches took, under the names that `vllm bench latency` gives them."""

from typing import Any

import numpy as np

from testbed.config.units import NS_PER_S
from testbed.results.metrics.window import Table
from testbed.results.records import REJECTED

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def batch_figures(requests: Table, size: int) -> dict[str, Any]:
    """In seconds. A batch counts only if it is full, and all of it completed."""
    firsts = np.flatnonzero(np.diff(due_ns := np.sort(requests["due_ns"]), prepend=-1))
    order = np.argsort(requests["due_ns"], kind="stable")
    done = np.add.reduceat(requests["ending"][order] < REJECTED, firsts, dtype=int)
    seconds = ((np.maximum.reduceat(requests["finish_ns"][order], firsts) - due_ns[firsts]) / NS_PER_S)[done == size]
    if not len(seconds):
        return {"avg_latency": None, "latencies": [], "percentiles": None}
    percentiles = dict(zip(map(str, _PERCENTILES), np.percentile(seconds, _PERCENTILES).tolist(), strict=True))
    return {"avg_latency": float(seconds.mean()), "latencies": seconds.tolist(), "percentiles": percentiles}
