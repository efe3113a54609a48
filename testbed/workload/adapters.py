"""Which LoRA adapter each request asks for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.workload.draws import Stream, generator
from testbed.workload.workload import Workload, separate_prefixes


def check_adapters(workload: Workload, settings: Settings) -> None:
    """Refuses a trace that asks for an adapter which the engine does not have. Raises `InputError`."""
    if settings.url or settings.launch:
        return
    for name in filter(None, workload.adapter_names):
        if name not in (settings.lora_modules or ()):
            raise InputError(
                f"The trace asks for the adapter {name[:80]!r}. Add it to --lora-modules, "
                "or do without a table's adapters with --trace-columns adapter=none."
            )


def with_adapters(
    workload: Workload, offered: Sequence[str], tenant_adapters: Sequence[str | None], seed: int
) -> Workload:
    """Gives each conversation its tenant's adapter, or else the trace's, or else any of those `offered`."""
    names = tuple(dict.fromkeys(["", *offered, *filter(None, tenant_adapters), *workload.adapter_names]))
    if len(names) == 1:
        return workload
    if workload.adapter is not None:
        new_indices = np.array([names.index(name) for name in workload.adapter_names])
        adapter = new_indices[workload.adapter]
    elif offered:
        drawn = generator(seed, Stream.ADAPTER).random(len(workload))[workload.conversation_index]
        adapter = 1 + (drawn * len(offered)).astype(np.int64)
    else:
        adapter = np.zeros(len(workload), dtype=np.int64)
    for tenant, name in enumerate(tenant_adapters):
        if name is not None:
            adapter[workload.tenant == tenant] = names.index(name)
    # An adapter changes the KV cache, so a prefix is shared only under the same one.
    prefixes = separate_prefixes(workload.prefixes, adapter.tolist()) if workload.prefixes else None
    return replace(workload, adapter=adapter, adapter_names=names, prefixes=prefixes)
