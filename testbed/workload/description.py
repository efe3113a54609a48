"""The figures that describe a workload: rates, lengths, burstiness and reusable prefixes."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from testbed.config.settings import Settings
from testbed.config.units import NS_PER_S
from testbed.workload.source import LoadSource
from testbed.workload.workload import Column, Workload

_BLOCK_SIZE = 16
_WINDOWS_S = {"second": 1, "minute": 60}


def describe_source(settings: Settings) -> Iterator[dict[str, Any]]:
    """Once for each rate. Raises `InputError`."""
    source = LoadSource(settings)
    for rate in settings.request_rate or (None,):
        source.check_rate(rate)
        figures = describe_workload(source.workload(rate, settings.seed))
        yield {"format": source.trace.format if source.trace else "Synthetic", **figures, "warnings": source.warnings}


def describe_workload(workload: Workload) -> dict[str, Any]:
    """Later turns of a conversation are placed as if answers took no time."""
    times_ns = np.sort(workload.earliest_ns())
    span_ns = int(times_ns[-1] - times_ns[0])
    gaps = np.diff(workload.arrival_ns[workload.openers]).astype(float)
    figures: dict[str, Any] = {
        "requests": len(workload),
        "conversations": None if workload.session is None else len(np.unique(workload.session[workload.session >= 0])),
        "duration": span_ns / NS_PER_S,
        "request_rate": workload.rate,
    }
    for name, seconds in _WINDOWS_S.items():
        within = np.searchsorted(times_ns, times_ns + seconds * NS_PER_S) - np.arange(len(times_ns))
        figures[f"peak_{name}_rate"] = int(within.max()) / seconds if span_ns >= seconds * NS_PER_S else None
    # The shape of the Gamma distribution with the same mean and variance, as `--burstiness` takes it.
    even = len(gaps) < 2 or gaps.std() <= 1
    figures["burstiness"] = None if even else float(gaps.mean() ** 2 / gaps.var())
    for name, lengths in (("input", workload.input_tokens), ("output", workload.output_tokens)):
        figures[f"total_{name}_tokens"] = int(lengths.sum())
        figures |= {f"{statistic}_{name}_tokens": value for statistic, value in _statistics(lengths).items()}
    figures["reusable_prefix_share"] = _reusable_tokens(workload) / figures["total_input_tokens"]
    counts = (
        np.bincount(workload.tenant, minlength=len(workload.tenant_names)).tolist()
        if workload.tenant is not None
        else []
    )
    return figures | {"tenants": dict(zip(workload.tenant_names, counts, strict=True))}


def _statistics(lengths: Column) -> dict[str, float]:
    median, p90, p99 = np.quantile(lengths, [0.5, 0.9, 0.99]).tolist()
    return {"mean": float(lengths.mean()), "median": median, "p90": p90, "p99": p99, "max": int(lengths.max())}


def _reusable_tokens(workload: Workload) -> int:
    """What one cache of unbounded size would hit, in whole blocks, with requests run one at a time."""
    computed: dict[Hashable, int] = {}
    total = 0
    lengths = zip(workload.input_tokens.tolist(), workload.output_tokens.tolist(), strict=True)
    for prefix, (prompt, answer) in zip(workload.prefixes or (), lengths, strict=False):
        reach = start = 0
        for end, identity in prefix:
            before = computed.get(identity, 0)
            if reach == start:
                reach = max(reach, min(end, before))
            computed[identity], start = max(before, min(end, prompt + answer - 1)), end
        total += min(reach, prompt - 1) // _BLOCK_SIZE * _BLOCK_SIZE
    return total
