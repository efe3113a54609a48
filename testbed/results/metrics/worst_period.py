"""The five minutes of a run in which requests fared worst."""

from typing import Any

import numpy as np

from testbed.config.units import NS_PER_S
from testbed.results.metrics.sample import Sample
from testbed.results.records import Records, latencies_ns

_LENGTH_NS = 300 * NS_PER_S
_STRIDE_NS = 10 * NS_PER_S


def worst_five_minutes(records: Records) -> dict[str, Any]:
    """By when requests were due: the most that are not good, and of equal counts the most TTFT in all."""
    requests = records.requests
    order = np.argsort(requests["due_ns"], kind="stable")
    due_ns = requests["due_ns"][order]
    starts_ns = np.unique(due_ns // _STRIDE_NS) * _STRIDE_NS
    starts_ns = np.minimum(starts_ns, max(0, due_ns[-1] + 1 - _LENGTH_NS))
    firsts, ends = np.searchsorted(due_ns, starts_ns), np.searchsorted(due_ns, starts_ns + _LENGTH_NS)
    sums = [
        np.cumsum(np.append(0, each[order]))
        for each in (np.nan_to_num(latencies_ns(requests)["ttft"]), ~requests["good"])
    ]
    start_ns = int(starts_ns[np.lexsort([each[ends] - each[firsts] for each in sums])[-1]])
    sample = Sample(records, (requests["due_ns"] >= start_ns) & (requests["due_ns"] < start_ns + _LENGTH_NS))
    length_s = min(_LENGTH_NS, int(due_ns[-1]) + 1) / NS_PER_S
    return {
        "from_s": start_ns / NS_PER_S,
        "to_s": start_ns / NS_PER_S + length_s,
        "request_rate": sample.sent / length_s,
        "good_share": sample.good / sample.sent,
        **sample.latency_figures(),
    }
