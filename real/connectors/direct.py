"""The connector from a prefill replica straight to a decode replica, which pulls a prompt's KV.

Threads do it on both sides, so no step waits for it. `direct_sender.py` and `direct_receiver.py` are the two ends.
"""

from collections.abc import Sequence

from torch import Tensor

from testbed.policy.request import Request
from testbed.real.connectors.base import Connector, Entry, ReadEntries
from testbed.real.connectors.device_transfer import PoolBlocks
from testbed.real.connectors.direct_receiver import DirectReceiver, name_of
from testbed.real.connectors.direct_sender import DirectSender, Offer


class DirectConnector(Connector):
    """Either end of a transfer. One that `sends` listens for pulls."""

    def __init__(self, entry_bytes: int, sends: bool) -> None:
        self.sender = DirectSender() if sends else None
        self.receiver = DirectReceiver(entry_bytes)
        self.pull = self.receiver.pull
        # What another replica needs to pull from this one.
        self.address = self.sender.address if self.sender else None
        # The KV pool, if it is on one device.
        self.pool: Tensor | None = None
        self._pulled: dict[Request, dict[bytes, Entry]] = {}

    def hand_to(self, request: Request, entries: Sequence[Entry]) -> None:
        """Keeps pulled entries for the request, until it is admitted."""
        self._pulled[request] = {name_of(entry): entry for entry in entries}

    def find(self, request: Request, name: bytes) -> Entry | None:
        return self._pulled.get(request, {}).get(name)

    def discard(self, name: bytes) -> None:
        """Does nothing, since an entry is dropped with its request."""

    def offer(self, request: Request, names: Sequence[bytes], read_entries: ReadEntries) -> None:
        if request.keeps_blocks and names:
            self.offer_as(request, names[-1], names, read_entries, is_running=False)

    def offer_as(
        self, request: Request, name: bytes, names: Sequence[bytes], read_entries: ReadEntries, is_running: bool
    ) -> None:
        """Lets a pull that brings `name` read a request's first blocks, which have those `names`, until `forget`."""
        if not self.sender:
            return
        on_device = None
        if self.pool is not None:
            on_device = PoolBlocks(self.pool, request.tables[0].block_ids[: len(names)], names, is_running)
        self.sender.offer(request, Offer(name, len(names), read_entries, on_device))

    def forget(self, request: Request) -> None:
        self._pulled.pop(request, None)
        if self.sender:
            self.sender.withdraw(request)

    def clear(self) -> None:
        self._pulled.clear()
        self.pool = None
        if self.sender:
            self.sender.clear()
