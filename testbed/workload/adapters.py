"""Which LoRA adapter each request asks for."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.workload.draws import Stream, generator
from testbed.workload.workload import Workload


def check_adapters(workload: Workload, settings: Settings) -> None:
    """Raises `InputError` if a trace asks for an adapter that the engine does not have."""
    if settings.url or settings.launch:
        return
    for name in filter(None, workload.adapter_names):
        if name not in (settings.lora_modules or ()):
            raise InputError(
                f"The trace asks for the adapter {name[:80]!r}. Add it to --lora-modules, "
                "or do without a table's adapters with --trace-columns adapter=none."
            )


def with_adapters(workload: Workload, offered: Sequence[str], of_tenants: Sequence[str | None], seed: int) -> Workload:
    """A conversation has its tenant's adapter, the trace's, or any of those offered.

    Under two adapters, one prefix is two.
    """
    names = tuple(dict.fromkeys(["", *offered, *filter(None, of_tenants), *workload.adapter_names]))
    if len(names) == 1:
        return workload
    if workload.adapter is None:
        drawn = generator(seed, Stream.ADAPTER).random(len(workload))[np.cumsum(workload.openers) - 1]
        adapter = (drawn * len(offered)).astype(np.int64) + bool(offered)
    else:
        adapter = np.array([names.index(name) for name in workload.adapter_names])[workload.adapter]
    for tenant, name in enumerate(of_tenants):
        if name is not None:
            adapter[workload.tenant == tenant] = names.index(name)
    identities: dict[tuple[int, Hashable], int] = {}
    prefixes = [
        [(end, identities.setdefault((own, name), len(identities))) for end, name in prefix]
        for own, prefix in zip(adapter.tolist(), workload.prefixes or (), strict=False)
    ]
    return replace(workload, adapter=adapter, adapter_names=names, prefixes=prefixes or None)
