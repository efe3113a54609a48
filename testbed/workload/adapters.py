"""Which LoRA adapter each request asks for."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from testbed.workload.draws import Stream, generator
from testbed.workload.workload import Workload


def with_adapters(workload: Workload, offered: Sequence[str], of_tenants: Sequence[str | None], seed: int) -> Workload:
    """A conversation has its tenant's adapter, or any of those offered. Under two adapters, one prefix is two."""
    names = tuple(dict.fromkeys(["", *offered, *filter(None, of_tenants)]))
    if len(names) == 1:
        return workload
    drawn = generator(seed, Stream.ADAPTER).random(len(workload))[np.cumsum(workload.openers) - 1]
    adapter = (drawn * len(offered)).astype(np.int64) + bool(offered)
    for tenant, name in enumerate(of_tenants):
        if name is not None:
            adapter[workload.tenant == tenant] = names.index(name)
    identities: dict[tuple[int, Hashable], int] = {}
    prefixes = [
        [(end, identities.setdefault((own, name), len(identities))) for end, name in prefix]
        for own, prefix in zip(adapter.tolist(), workload.prefixes or (), strict=False)
    ]
    return replace(workload, adapter=adapter, adapter_names=names, prefixes=prefixes or None)
