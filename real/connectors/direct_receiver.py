"""The end of the direct connector that pulls blocks, by the better of two routes for each sender."""

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec
import torch
from torch import Tensor

from testbed.kernels.choosing import Choice, run_trial
from testbed.real.connectors.base import Entry
from testbed.real.connectors.device_transfer import DeviceEntry, DeviceReceiver, read_count
from testbed.real.connectors.direct_sender import TRIAL_NAME, Ask, connect
from testbed.real.connectors.entry_codec import HEADER_BYTES, NAME_BYTES, BlockLayout
from testbed.real.connectors.shared_buffer import Handle
from testbed.real.worker.transfers import as_bytes

THROUGH_HOST = "through host memory"
DEVICE_TO_DEVICE = "device to device"
_MAX_HANDLE_BYTES = 4096


class DirectReceiver:
    """Pulls blocks through host memory, or from device to device once a trial has found that right and faster.

    A sender's trial starts with the first pull from it, in a thread of its own, so no request waits for one.
    """

    def __init__(self, entry_bytes: int) -> None:
        self._entry_bytes = entry_bytes
        self._device_receiver: DeviceReceiver | None = None
        # These three are by a sender's address.
        self._threads: dict[str, threading.Thread] = {}
        self._buffers: dict[str, Tensor] = {}
        self.choices: dict[str, Choice] = {}

    def map_buffers(self, layout: BlockLayout, device: torch.device, max_bytes: int) -> None:
        """Lets blocks come from device to device. Raises what `DeviceReceiver` does."""
        self._device_receiver = DeviceReceiver(layout, device, max_bytes)

    def pull(self, address: str, name: bytes, first_block: int) -> list[Entry]:
        """Fetches an offer's blocks from `first_block` on, and returns as many as arrive. Any thread may call it."""
        if self._device_receiver:
            thread = threading.Thread(target=self._follow_sender, args=[address], daemon=True)
            if self._threads.setdefault(address, thread) is thread:
                thread.start()
        on_device: list[DeviceEntry] = []
        buffer = self._buffers.get(address)
        if buffer is not None:
            on_device, is_whole = self._pull_chunks(address, name, first_block, buffer)
            if is_whole:
                return [*on_device]
        return [*on_device, *self._pull_entries(address, name, first_block + len(on_device))]

    def _pull_entries(self, address: str, name: bytes, first_block: int) -> list[bytes]:
        entries = []
        with suppress(OSError), connect(address, Ask.ENTRIES, name, first_block) as peer, peer.makefile("rb") as stream:
            while entry := stream.read(self._entry_bytes):
                entries.append(entry)
        return entries

    def _pull_chunks(
        self, address: str, name: bytes, first_block: int, buffer: Tensor
    ) -> tuple[list[DeviceEntry], bool]:
        """Returns the blocks that arrive through the sender's buffer, and whether they are all that it has."""
        assert self._device_receiver
        entries = []
        total = None
        with suppress(OSError), connect(address, Ask.CHUNKS, name, first_block) as peer, peer.makefile("rb") as stream:
            total = read_count(stream)
            # One by one, so that those before an error are kept.
            for entry in self._device_receiver.receive(peer, stream, buffer, total):
                entries.append(entry)
        return entries, len(entries) == total

    def _follow_sender(self, address: str) -> None:
        """Maps a sender's buffer and tries it. If it is chosen, keeps it mapped until the sender ends."""
        assert self._device_receiver
        subject = f"KV from the replica on port {address.split()[0]}"
        try:
            with connect(address, Ask.HANDLE) as peer, peer.makefile("rb") as stream:
                if not stream.peek(1):
                    raise ValueError("that replica shares no buffer")
                encoded = stream.read(min(read_count(stream), _MAX_HANDLE_BYTES))
                buffer = self._device_receiver.map(msgspec.msgpack.decode(encoded, type=Handle))
                choice = self._try_routes(subject, address, buffer)
                if choice.picked == DEVICE_TO_DEVICE:
                    self._buffers[address] = buffer
                self._announce(address, choice)
                if address in self._buffers:
                    peer.settimeout(None)
                    with suppress(OSError):
                        peer.recv(1)
                    del self._buffers[address]
        except (OSError, RuntimeError, TypeError, ValueError, msgspec.DecodeError) as error:
            fault = str(error).partition("\n")[0]
            self._announce(address, Choice(subject, THROUGH_HOST, "the only route", {}, {DEVICE_TO_DEVICE: fault}))

    def _try_routes(self, subject: str, address: str, buffer: Tensor) -> Choice:
        """Pulls the sender's trial blocks by both routes, and compares their bytes and their times."""
        routes: dict[str, Callable[[], Sequence[Entry]]] = {
            THROUGH_HOST: partial(self._pull_entries, address, TRIAL_NAME, 0),
            DEVICE_TO_DEVICE: lambda: self._pull_chunks(address, TRIAL_NAME, 0, buffer)[0],
        }
        expected = list(map(name_and_values, routes[THROUGH_HOST]()))
        return run_trial(
            subject,
            routes,
            is_right=lambda route: bool(expected) and list(map(name_and_values, route())) == expected,
            workloads=lambda route: [route],
            # Each route waits for its own copies. To wait for the whole GPU would time the engine's steps.
            device=torch.device("cpu"),
            in_graph=False,
        )

    def _announce(self, address: str, choice: Choice) -> None:
        print(choice.describe(), *choice.notices(), sep="\n", file=sys.stderr)
        self.choices[address] = choice


def name_of(entry: Entry) -> bytes:
    return entry.name if isinstance(entry, DeviceEntry) else entry[:NAME_BYTES]


def name_and_values(entry: Entry) -> tuple[bytes, bytes]:
    if isinstance(entry, DeviceEntry):
        return entry.name, bytes(as_bytes(entry.chunk[entry.row].cpu()))
    return name_of(entry), entry[HEADER_BYTES:]
