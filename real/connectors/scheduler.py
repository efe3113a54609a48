"""The scheduler's side of the KV connectors. It promises only blocks that it has in hand, and has checked."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from testbed.config.pools import Role
from testbed.config.settings import Settings
from testbed.config.units import GIB
from testbed.policy.core.output import SchedulerOutput
from testbed.policy.core.scheduler import Scheduler
from testbed.policy.kv_cache.offload import Tier
from testbed.policy.request import Request
from testbed.real.connectors.base import Connector, Entry, ReadEntries
from testbed.real.connectors.device_transfer import DeviceEntry, receiver_bytes, sender_bytes
from testbed.real.connectors.direct import DirectConnector
from testbed.real.connectors.entry_codec import NAME_BYTES, EntryCodec, encode_entries
from testbed.real.connectors.stores import FolderStore, HostStore, usable_folder
from testbed.real.setup import EngineSetup
from testbed.real.worker.device import Device
from testbed.real.worker.executor import Executor, IncomingKV
from testbed.real.worker.transfers import upload
from testbed.real.worker.worker import Worker

_MAX_CONCURRENT_PULLS = 4


class _FoundBlock(NamedTuple):
    kv: Tensor | DeviceEntry
    source: Connector


class KVConnectorScheduler(Tier):
    """The scheduler's `Tier` on the real engine. It asks a direct connector first, and then any store."""

    _executor: Executor | None

    def __init__(self, settings: Settings, role: Role, setup: EngineSetup) -> None:
        """Opens the connectors that the settings name. Raises `InputError`."""
        self._block_size = setup.config.block_size
        self._codec = EntryCodec(settings, setup)
        self._connectors: list[Connector] = []
        self.direct: DirectConnector | None = None
        if _is_direct(settings, role):
            self.direct = DirectConnector(self._codec.entry_bytes, sends=role != "decode")
            self._connectors.append(self.direct)
            if setup.model.device.type == "cuda":
                self.skip_host_memory(role, setup)
        self.has_store = settings.kv_tier != "none"
        self.hands_over = role == "prefill"
        if self.has_store:
            self._connectors.append(_open_store(settings, self._codec.entry_bytes, setup.warnings))
        self._pull_threads = ThreadPoolExecutor(_MAX_CONCURRENT_PULLS)

    def skip_host_memory(self, role: Role, setup: EngineSetup) -> None:
        """Lets the direct connector move KV from device to device, or warns that it cannot."""
        assert self.direct
        if setup.worker_group:
            setup.warnings.append("KV transfers go through host memory, since this replica has several GPUs.")
            return
        device = setup.model.device
        try:
            if self.direct.sender:
                self.direct.sender.share_buffer(self._codec.layout, device)
            if role != "prefill":
                memory_bytes = Device.named(str(device), select=False).memory_bytes
                self.direct.receiver.map_buffers(self._codec.layout, device, receiver_bytes(memory_bytes))
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            setup.warnings.append(f"KV transfers go through host memory, since the GPU cannot share a buffer: {cause}")

    def start(self, scheduler: Scheduler, executor: Executor, tally: Counter[str]) -> None:
        """Starts afresh, for a new scheduler."""
        self.stop()
        self._scheduler = scheduler
        self._executor = executor
        self._stopwatch = executor.kv_copies
        self._tally = tally
        if self.direct and isinstance(executor, Worker) and isinstance(executor.kv, Tensor):
            self.direct.pool = executor.kv

    def stop(self) -> None:
        """Forgets every request, and drops its reference to the pool."""
        for connector in self._connectors:
            connector.clear()
        self._incoming: list[IncomingKV] = []
        # The request that was last asked about, which may wait for room, and its blocks by their positions.
        self._found_for: Request | None = None
        self._found: dict[int, _FoundBlock] = {}
        self._executor = None

    def pull(self, request: Request, address: str) -> Future[list[Entry]]:
        """Starts fetching a prompt's KV, before the request is added. The result is for `direct.hand_to`."""
        assert self.direct
        last_block = request.prompt_tokens // self._block_size - 1
        last_name = self._codec.name(request, last_block) if last_block >= 0 else bytes(NAME_BYTES)
        # Behind a queue its cached prefix could be evicted before it is admitted, and would have to be computed.
        cached_tokens = 0 if self._scheduler.num_waiting else self._scheduler.cached_tokens(request)
        return self._pull_threads.submit(self.direct.pull, address, last_name, cached_tokens // self._block_size)

    def available(self, request: Request) -> int:
        # A fork copies its prompt from its sibling.
        if request.fork_of:
            return 0
        if request is not self._found_for:
            self._found_for = request
            self._found = {}
        first = self._scheduler.cached_tokens(request) // self._block_size
        end = first
        with self._stopwatch:
            while end < self._num_reusable_blocks(request) and (end in self._found or self._find(request, end)):
                end += 1
        return end * self._block_size if end > first else 0

    def load(self, request: Request, cached: int) -> int:
        first = cached // self._block_size
        end = request.computed // self._block_size
        blocks = [self._found[position] for position in range(first, end)]
        start = first
        for kv in _join([block.kv for block in blocks]):
            self._incoming.append(IncomingKV(request.tables[0].block_ids[start : start + len(kv)], kv))
            start += len(kv)
        self.forget(request)
        num_transferred = sum(block.source is self.direct for block in blocks)
        self._tally["transferred_tokens"] += num_transferred * self._block_size
        return (len(blocks) - num_transferred) * self._block_size

    def take_incoming(self, plan: SchedulerOutput) -> list[IncomingKV]:
        """Returns the KV that the plan which has just been made must write to the pool."""
        incoming = self._incoming
        self._incoming = []
        # A prefetched block may have been evicted since, for a swap that the step makes before it writes these.
        swapped_in = {block for copy in plan.copies if not copy.outward for block in copy.block_ids}
        if swapped_in:
            incoming = [_without(swapped_in, part) for part in incoming]
        return [part for part in incoming if part.block_ids]

    def keep(self, request: Request) -> None:
        self._offer(request, request.tables[0].block_ids[: self._num_reusable_blocks(request)], self._connectors)

    def store_blocks(self, request: Request, num_blocks: int, block_ids: list[int]) -> int:
        stores = [connector for connector in self._connectors if connector is not self.direct]
        return self._offer(request, block_ids[:num_blocks], stores) * self._block_size

    def entries_reader(self, request: Request, block_ids: list[int]) -> tuple[list[bytes], ReadEntries]:
        """Returns the names of a request's first blocks, and what reads their entries for as long as it holds them."""
        names = [self._codec.name(request, block) for block in range(len(block_ids))]
        executor = self._executor

        def read_entries(positions: Sequence[int]) -> list[bytes]:
            assert executor
            wanted_ids = [block_ids[position] for position in positions]
            wanted_names = [names[position] for position in positions]
            return encode_entries(executor.read_blocks(wanted_ids), wanted_names)

        return names, read_entries

    def _offer(self, request: Request, block_ids: list[int], connectors: list[Connector]) -> int:
        """Offers a request's first blocks to some connectors. Returns how many blocks they read at once."""
        names, read_entries = self.entries_reader(request, block_ids)
        num_read = 0

        def read_and_count(positions: Sequence[int]) -> list[bytes]:
            nonlocal num_read
            num_read += len(positions)
            return read_entries(positions)

        with self._stopwatch:
            for connector in connectors:
                connector.offer(request, names, read_and_count)
        return num_read

    def forget(self, request: Request) -> None:
        if request is self._found_for:
            self._found_for = None
            self._found = {}
        for connector in self._connectors:
            connector.forget(request)

    def _num_reusable_blocks(self, request: Request) -> int:
        """Returns the full blocks before the last token, which always goes through the model."""
        return (request.length - 1) // self._block_size

    def _find(self, request: Request, block: int) -> bool:
        """Looks for a valid entry for the block, and adds it to `_found`."""
        name = self._codec.name(request, block)
        for connector in self._connectors:
            entry = connector.find(request, name)
            if entry is None:
                continue
            kv = entry if isinstance(entry, DeviceEntry) else self._codec.decode(name, entry)
            if kv is not None:
                self._found[block] = _FoundBlock(kv, connector)
                return True
            connector.discard(name)
        return False


def transfer_bytes(settings: Settings, role: Role, device: Device) -> int:
    """Returns the memory that transfers from GPU to GPU need, which the KV pool must leave."""
    if not (_is_direct(settings, role) and device.is_gpu and settings.devices_per_replica == 1):
        return 0
    sending_bytes = 0 if role == "decode" else sender_bytes()
    receiving_bytes = 0 if role == "prefill" else receiver_bytes(device.memory_bytes)
    return sending_bytes + receiving_bytes


def _is_direct(settings: Settings, role: Role) -> bool:
    return (role != "combined" and settings.kv_connector == "direct") or settings.migration != "none"


def _join(blocks: Sequence[Tensor | DeviceEntry]) -> Iterator[Tensor]:
    """Yields a request's consecutive blocks in runs: those on the host joined, and the others as views of chunks."""
    for _, grouped in groupby(blocks, lambda block: id(block.chunk) if isinstance(block, DeviceEntry) else None):
        run = list(grouped)
        if isinstance(first := run[0], DeviceEntry):
            yield first.chunk[first.row : first.row + len(run)]
        else:
            yield torch.cat(cast(list[Tensor], run))


def _without(block_ids: set[int], incoming: IncomingKV) -> IncomingKV:
    kept = [index for index, block in enumerate(incoming.block_ids) if block not in block_ids]
    kv = incoming.kv.index_select(0, upload(np.array(kept, np.int64), incoming.kv.device))
    return IncomingKV([incoming.block_ids[index] for index in kept], kv)


def _open_store(settings: Settings, entry_bytes: int, warnings: list[str]) -> Connector:
    """Returns the KV tier's store. By default it takes at most a quarter of the memory, or of the folder's disk."""
    folder = usable_folder(settings.kv_tier_dir) if settings.kv_tier_dir else None
    total_bytes = shutil.disk_usage(folder).total if folder else Device.named("cpu").memory_bytes
    max_bytes = int(settings.kv_tier_gib * GIB)
    if "kv_tier_gib" not in settings.model_fields_set and total_bytes // 4 < max_bytes:
        max_bytes = total_bytes // 4
        warnings.append(f"The KV tier has {max_bytes / GIB:.2g} GiB, a quarter of what there is. See --kv-tier-gib.")
    if folder:
        return FolderStore(folder, max_bytes, entry_bytes)
    return HostStore(max_bytes // entry_bytes)
