"""The real engine's `KVMover`: a running request's whole blocks go to another replica through the direct connector."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from testbed.policy.request import Request
from testbed.real.connectors.base import Entry
from testbed.real.connectors.entry_codec import NAME_BYTES
from testbed.real.connectors.scheduler import KVConnectorScheduler


class ConnectorMover:
    """Adapts a `KVConnectorScheduler` to the server's `KVMover` interface, which documents these methods."""

    def __init__(self, connector: KVConnectorScheduler, block_size: int) -> None:
        assert connector.direct
        self._connector = connector
        self._direct = connector.direct
        self._block_size = block_size
        self._pull_thread = ThreadPoolExecutor(1)

    def offer(self, request: Request, move_id: int, tokens: int) -> None:
        num_blocks = tokens // self._block_size
        names, read_entries = self._connector.entries_reader(request, request.tables[0].block_ids[:num_blocks])
        # Not under its last block's name, which a request with the same tokens and other blocks may offer too.
        self._direct.offer_as(request, move_id.to_bytes(NAME_BYTES), names, read_entries, is_running=True)

    def withdraw(self, request: Request) -> None:
        self._direct.forget(request)

    def pull(self, address: str | None, move_id: int, tokens: int) -> Future[tuple[int, Sequence[Entry]]]:
        def fetch() -> tuple[int, Sequence[Entry]]:
            assert address
            entries = self._direct.pull(address, move_id.to_bytes(NAME_BYTES), first_block=0)
            return len(entries) * self._block_size, entries

        return self._pull_thread.submit(fetch)

    def natural_length(self, request: Request) -> int:
        return 0

    def resume(self, request: Request, kv: Sequence[Entry] | None, natural_length: int) -> None:
        if kv:
            self._direct.hand_to(request, kv)
