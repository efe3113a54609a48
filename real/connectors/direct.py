"""The connector from a prefill replica straight to a decode replica, which pulls a prompt's KV over loopback.

Threads do it on both sides, so no step waits for it.
"""

import hmac
import secrets
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

from testbed.policy.request import Request
from testbed.real.connectors.base import Connector, Save
from testbed.real.connectors.entries import NAME_BYTES
from testbed.real.parallel.mesh import LOOPBACK

_PATIENCE_S = 10
_POSITION_BYTES = 4


class Direct(Connector):
    def __init__(self, entry_bytes: int, sends: bool) -> None:
        self._entry_bytes = entry_bytes
        # By request: the name of its last block, how many it has, and the way to them.
        self._offers: dict[Request, tuple[bytes, int, Save]] = {}
        # Held while blocks are read, so that they cannot be given to another request meanwhile.
        self._reading = threading.Lock()
        self._pulled: dict[Request, dict[bytes, bytes]] = {}
        self._token = secrets.token_hex(16).encode()
        # What another replica needs to pull from this one.
        self.address: str | None = None
        if sends:
            listener = socket.create_server((LOOPBACK, 0))
            self.address = f"{listener.getsockname()[1]} {self._token.decode()}"
            threading.Thread(target=self._serve, args=[listener], daemon=True).start()

    def pull(self, address: str, last_name: bytes, first_block: int) -> list[bytes]:
        """From any thread. As many of the entries from `first_block` on as arrive."""
        (port, token), entries = address.split(), []
        with suppress(OSError), socket.create_connection((LOOPBACK, int(port)), _PATIENCE_S) as peer:
            peer.sendall(token.encode() + last_name + first_block.to_bytes(_POSITION_BYTES))
            with peer.makefile("rb") as stream:
                while entry := stream.read(self._entry_bytes):
                    entries.append(entry)
        return entries

    def hand_to(self, request: Request, entries: Sequence[bytes]) -> None:
        self._pulled[request] = {entry[:NAME_BYTES]: entry for entry in entries}

    def find(self, request: Request, name: bytes) -> bytes | None:
        return self._pulled.get(request, {}).get(name)

    def discard(self, name: bytes) -> None:
        """It goes with its request."""

    def offer(self, request: Request, names: Sequence[bytes], save: Save) -> None:
        if request.keeps_blocks and names:
            self._offers[request] = names[-1], len(names), save

    def forget(self, request: Request) -> None:
        self._pulled.pop(request, None)
        if request in self._offers:
            with self._reading:
                del self._offers[request]

    def clear(self) -> None:
        self._pulled.clear()
        with self._reading:
            self._offers.clear()

    def _serve(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                threading.Thread(target=self._answer, args=[listener.accept()[0]], daemon=True).start()

    def _answer(self, peer: socket.socket) -> None:
        with suppress(OSError), peer, peer.makefile("rb") as stream:
            peer.settimeout(_PATIENCE_S)
            if not hmac.compare_digest(stream.read(len(self._token)), self._token):
                return
            wanted = stream.read(NAME_BYTES)
            first_block = int.from_bytes(stream.read(_POSITION_BYTES))
            with self._reading:
                offer = next((own for own in list(self._offers.values()) if own[0] == wanted), None)
                entries = offer[2](range(first_block, offer[1])) if offer and first_block < offer[1] else []
            for entry in entries:
                peer.sendall(entry)
