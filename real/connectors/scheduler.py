"""The scheduler's side of an exchange. It promises only blocks that it has in hand, and has checked."""

import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from testbed.config.pools import Role
from testbed.config.settings import Settings
from testbed.config.units import GIB
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.kv_cache.offload import Tier
from testbed.policy.request import Request
from testbed.real.connectors.base import Connector
from testbed.real.connectors.direct import Direct
from testbed.real.connectors.entries import Entries
from testbed.real.connectors.stores import FolderStore, HostStore, usable_folder
from testbed.real.setup import Setup
from testbed.real.worker.device import Device
from testbed.real.worker.executor import Executor, IncomingKV

_PULLS_AT_ONCE = 4


class KVConnectorScheduler(Tier):
    _executor: Executor | None

    def __init__(self, settings: Settings, role: Role, setup: Setup) -> None:
        """Raises `InputError`."""
        self._block_size, self._entries = setup.config.block_size, Entries(settings, setup)
        is_direct = role != "combined" and settings.kv_connector == "direct"
        self.direct = Direct(self._entries.size, role == "prefill") if is_direct else None
        store = None if settings.kv_tier == "none" else _store(settings, self._entries.size, setup.warnings)
        self._connectors: list[Connector] = [own for own in (self.direct, store) if own]
        self._threads = ThreadPoolExecutor(_PULLS_AT_ONCE)

    def start(self, scheduler: Scheduler, executor: Executor, tally: Counter[str]) -> None:
        self.stop()
        self._scheduler, self._executor, self._tally = scheduler, executor, tally

    def stop(self) -> None:
        """Forgets every request, and lets the pool go."""
        for connector in self._connectors:
            connector.clear()
        self._arrivals: list[IncomingKV] = []
        # For the request that was last asked about, which may wait for room: each block, and where it came from.
        self._asker: Request | None = None
        self._found: dict[int, tuple[Tensor, Connector]] = {}
        self._executor = None

    def pull(self, request: Request, address: str) -> Future[list[bytes]]:
        """Before the request is added. What comes is for `direct.hand_to`."""
        assert self.direct
        last_block = request.prompt_tokens // self._block_size - 1
        name = self._entries.name(request, last_block) if last_block >= 0 else bytes(32)
        # Behind a queue its cached prefix could be evicted before it is admitted, and would have to be computed.
        cached_tokens = 0 if self._scheduler.num_waiting else self._scheduler.cached_tokens(request)
        return self._threads.submit(self.direct.pull, address, name, cached_tokens // self._block_size)

    def available(self, request: Request) -> int:
        # A fork copies its prompt from its sibling.
        if request.fork_of:
            return 0
        if request is not self._asker:
            self._asker, self._found = request, {}
        end = first = self._scheduler.cached_tokens(request) // self._block_size
        while end < (request.length - 1) // self._block_size and (end in self._found or self._find(request, end)):
            end += 1
        return end * self._block_size if end > first else 0

    def load(self, request: Request, cached: int) -> int:
        first, end = cached // self._block_size, request.computed // self._block_size
        blocks, sources = zip(*(self._found[block] for block in range(first, end)), strict=True)
        self._arrivals.append(IncomingKV(request.tables[0].block_ids[first:end], torch.cat(blocks)))
        self.forget(request)
        transferred = sources.count(self.direct)
        self._tally["transferred_tokens"] += transferred * self._block_size
        return (len(blocks) - transferred) * self._block_size

    def take_arrivals(self) -> list[IncomingKV]:
        """Those of the plan that has just been made."""
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def keep(self, request: Request) -> None:
        names = [self._entries.name(request, block) for block in range((request.length - 1) // self._block_size)]
        executor, block_ids = self._executor, request.tables[0].block_ids[: len(names)]

        def save(places: Sequence[int]) -> list[bytes]:
            assert executor
            return self._entries.save(executor, [block_ids[at] for at in places], [names[at] for at in places])

        for connector in self._connectors:
            connector.offer(request, names, save)

    def forget(self, request: Request) -> None:
        if request is self._asker:
            self._asker, self._found = None, {}
        for connector in self._connectors:
            connector.forget(request)

    def _find(self, request: Request, block: int) -> bool:
        name = self._entries.name(request, block)
        for connector in self._connectors:
            if (entry := connector.find(request, name)) is not None:
                if (values := self._entries.load(name, entry)) is not None:
                    self._found[block] = values, connector
                    return True
                connector.discard(name)
        return False


def _store(settings: Settings, entry_bytes: int, warnings: list[str]) -> Connector:
    """By default it takes at most a quarter of the memory, or of the folder's disk."""
    folder = usable_folder(settings.kv_tier_dir) if settings.kv_tier_dir else None
    room_bytes = int(settings.kv_tier_gib * GIB)
    share_bytes = (shutil.disk_usage(folder).total if folder else Device.named("cpu").memory_bytes) // 4
    if "kv_tier_gib" not in settings.model_fields_set and share_bytes < room_bytes:
        room_bytes = share_bytes
        warnings.append(f"The KV tier has {room_bytes / GIB:.2g} GiB, a quarter of what there is. See --kv-tier-gib.")
    return FolderStore(folder, room_bytes, entry_bytes) if folder else HostStore(room_bytes // entry_bytes)
