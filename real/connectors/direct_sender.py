"""The end of the direct connector that listens on loopback, and answers pulls in threads of its own."""

import hmac
import secrets
import socket
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import NamedTuple

import msgspec
import torch

from testbed.real.connectors.base import ReadEntries
from testbed.real.connectors.device_transfer import COUNT_BYTES, DeviceSender, PoolBlocks, read_count
from testbed.real.connectors.entry_codec import NAME_BYTES, BlockLayout, encode_entries
from testbed.real.parallel.mesh import LOOPBACK

TIMEOUT_S = 10
# Of the random blocks that a receiver tries both routes on.
TRIAL_NAME = b"trial".ljust(NAME_BYTES)
_TRIAL_BYTES = 8 * 2**20
_MAX_TRIAL_BLOCKS = 32


class Ask(Enum):
    """What a connection is for."""

    # Blocks as entries, on the socket.
    ENTRIES = b"e"
    # Blocks through the shared buffer.
    CHUNKS = b"c"
    # The shared buffer's handle. The connection then stays open, so that the receiver learns when the sender ends.
    HANDLE = b"h"


class Offer(NamedTuple):
    """The blocks that an ended request keeps for a decode replica, or those of a request that migrates."""

    # What a pull must bring.
    name: bytes
    num_blocks: int
    read_entries: ReadEntries
    # The same blocks, if they can go from device to device.
    on_device: PoolBlocks | None = None


@contextmanager
def connect(address: str, ask: Ask, name: bytes = bytes(NAME_BYTES), first_block: int = 0) -> Iterator[socket.socket]:
    """Opens a connection to the sender at `address`, and asks it for something. Raises `OSError`."""
    port, token = address.split()
    with socket.create_connection((LOOPBACK, int(port)), TIMEOUT_S) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        peer.sendall(token.encode() + ask.value + name + first_block.to_bytes(COUNT_BYTES))
        yield peer


class DirectSender:
    """Keeps offers of blocks, and serves them to pulls that bring its secret token."""

    def __init__(self) -> None:
        self._offers: dict[Hashable, Offer] = {}
        # Held while blocks are read, so that they cannot be given to another request meanwhile.
        self._read_lock = threading.Lock()
        self._token = secrets.token_hex(16).encode()
        self._device_sender: DeviceSender | None = None
        self._trial_offers: Sequence[Offer] = ()
        listener = socket.create_server((LOOPBACK, 0))
        # What another replica needs to pull from this one.
        self.address = f"{listener.getsockname()[1]} {self._token.decode()}"
        threading.Thread(target=self._serve, args=[listener], daemon=True).start()

    def share_buffer(self, layout: BlockLayout, device: torch.device) -> None:
        """Lets blocks go from device to device. Raises what `DeviceSender` does."""
        device_sender = DeviceSender(layout, device)
        self._trial_offers = [_trial_offer(layout, device)]
        self._device_sender = device_sender

    def offer(self, owner: Hashable, offer: Offer) -> None:
        self._offers[owner] = offer

    def withdraw(self, owner: Hashable) -> None:
        """Ends any offer of this owner. Once it returns, nothing reads the blocks."""
        if owner in self._offers:
            with self._read_lock:
                del self._offers[owner]

    def clear(self) -> None:
        with self._read_lock:
            self._offers.clear()

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                peer, _ = listener.accept()
                threading.Thread(target=self._answer, args=[peer], daemon=True).start()

    def _answer(self, peer: socket.socket) -> None:
        with suppress(OSError), peer, peer.makefile("rb") as stream:
            peer.settimeout(TIMEOUT_S)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            if not hmac.compare_digest(stream.read(len(self._token)), self._token):
                return
            ask = stream.read(1)
            name = stream.read(NAME_BYTES)
            first_block = read_count(stream)
            if ask == Ask.ENTRIES.value:
                for entry in self._read_entries(name, first_block):
                    peer.sendall(entry)
            elif ask == Ask.CHUNKS.value and self._device_sender:
                # The receiver then pulls the rest as entries.
                with suppress(torch.OutOfMemoryError):
                    self._device_sender.send(peer, first_block, lambda: self._hold_on_device(name))
            elif ask == Ask.HANDLE.value and self._device_sender:
                handle = msgspec.msgpack.encode(self._device_sender.handle)
                peer.sendall(len(handle).to_bytes(COUNT_BYTES) + handle)
                peer.settimeout(None)
                peer.recv(1)

    def _find(self, name: bytes) -> Offer | None:
        # A copy, since the engine's thread adds offers without the lock.
        offers = [*self._offers.values(), *self._trial_offers]
        return next((offer for offer in offers if offer.name == name), None)

    def _read_entries(self, name: bytes, first_block: int) -> list[bytes]:
        with self._read_lock:
            offer = self._find(name)
            if offer and first_block < offer.num_blocks:
                return offer.read_entries(range(first_block, offer.num_blocks))
        return []

    @contextmanager
    def _hold_on_device(self, name: bytes) -> Iterator[PoolBlocks | None]:
        with self._read_lock:
            offer = self._find(name)
            yield offer.on_device if offer else None


def _trial_offer(layout: BlockLayout, device: torch.device) -> Offer:
    """Returns random blocks of a small pool of their own, out of order as a request's are."""
    num_blocks = max(1, min(_MAX_TRIAL_BLOCKS, _TRIAL_BYTES // layout.size_bytes))
    num_layers, _, *block_shape = layout.shape
    values = torch.randn(num_layers, 2, num_blocks, *block_shape, generator=torch.Generator())
    pool = values.to(layout.dtype).to(device)
    block_ids = list(reversed(range(num_blocks)))
    names = [block.to_bytes(NAME_BYTES) for block in block_ids]

    def read_entries(positions: Sequence[int]) -> list[bytes]:
        blocks = pool.cpu().movedim(2, 0)
        return encode_entries([blocks[block_ids[i]] for i in positions], [names[i] for i in positions])

    return Offer(TRIAL_NAME, num_blocks, read_entries, PoolBlocks(pool, block_ids, names))
