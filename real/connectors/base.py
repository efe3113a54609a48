"""The interface of a KV connector, which stores or moves entries. `entry_codec.py` makes and reads them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from testbed.policy.request import Request
from testbed.real.connectors.device_transfer import DeviceEntry

# One block: encoded in host memory, or as it came from another device.
Entry = bytes | DeviceEntry
# Returns the entries at some positions among a request's blocks.
ReadEntries = Callable[[Sequence[int]], list[bytes]]


class Connector(Protocol):
    """A source and a sink of entries. It never fails a request: what it cannot give or keep is computed again."""

    def find(self, request: Request, name: bytes) -> Entry | None:
        """Returns an entry that a waiting request could use. It has yet to be checked."""

    def discard(self, name: bytes) -> None:
        """Drops an entry that `find` gave, and that failed its check."""

    def offer(self, request: Request, names: Sequence[bytes], read_entries: ReadEntries) -> None:
        """Takes the blocks of a request that has ended. `read_entries` works in this call, or while it keeps them."""

    def forget(self, request: Request) -> None:
        """Drops what is kept for a request that needs no more entries, and whose blocks are about to be freed."""

    def clear(self) -> None:
        """Forgets all that is this engine's alone."""
