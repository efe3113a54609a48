"""Moves blocks from one replica's device to another's, a chunk at a time, through a buffer that the sender shares.

The socket carries only counts and names. The sender first says how many blocks it has, and then for each chunk:

1. The sender gathers the blocks into its buffer, waits for that, and sends their count and names.
2. The receiver copies the buffer to memory of its own, waits for that, and answers.
3. The sender confirms that it had not given up waiting and reused the buffer. Only then does the chunk count.

Neither ever writes to the other's memory, so a peer that hangs or dies can spoil nothing.
"""

import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from math import prod
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from testbed.real.connectors.entry_codec import NAME_BYTES, BlockLayout
from testbed.real.connectors.shared_buffer import Handle, SideStream, map_buffer, share_buffer
from testbed.real.worker.transfers import upload

COUNT_BYTES = 4
# 512 tokens of Llama-3.1-8B. Each chunk costs a round trip between two threads that share the GIL with their engines.
CHUNK_BYTES = 64 * 2**20
# The shared buffer, the blocks on their way into it, and the trial's blocks.
_SENDER_CHUNKS = 3
# Of a device's memory: for pulled blocks whose requests are not admitted yet.
_RECEIVER_SHARE = 1 / 64
# While another receiver hangs, a pull soon goes on through the host.
_BUFFER_TIMEOUT_S = 1
_DONE = b"."


class PoolBlocks(NamedTuple):
    """Some blocks of a pool of `[layers, 2, blocks, ...]`, with their entries' names."""

    pool: Tensor
    block_ids: Sequence[int]
    names: Sequence[bytes]
    # Whether a step in flight may still be writing them.
    are_in_use: bool = False


class DeviceEntry(NamedTuple):
    """A pulled block that is on the device, as `chunk[row]`."""

    name: bytes
    chunk: Tensor
    row: int


def sender_bytes() -> int:
    """Returns what a sender needs of its device's memory."""
    return _SENDER_CHUNKS * CHUNK_BYTES


def receiver_bytes(memory_bytes: int) -> int:
    """Returns how much of a device's memory a receiver may fill."""
    return max(CHUNK_BYTES, int(memory_bytes * _RECEIVER_SHARE))


def _chunk_shape(layout: BlockLayout) -> tuple[int, ...]:
    """Returns the shape of a chunk of bytes. Raises `ValueError` if no block fits one."""
    if layout.size_bytes > CHUNK_BYTES:
        raise ValueError(f"a block is larger than {CHUNK_BYTES // 2**20} MiB")
    *outer, head_dim = layout.shape
    return CHUNK_BYTES // layout.size_bytes, *outer, head_dim * layout.dtype.itemsize


class DeviceSender:
    """Owns the shared buffer, for as long as its process lives, and lends it to one receiver at a time."""

    def __init__(self, layout: BlockLayout, device: torch.device) -> None:
        """Raises `RuntimeError`, `OSError` or `ValueError` if the device cannot share a buffer."""
        shape = _chunk_shape(layout)
        self.device = device
        self._stream = SideStream(device)
        with self._stream.copying():
            self._bytes, self.handle = share_buffer(prod(shape), device)
            self._buffer = self._bytes.view(shape)
        self._buffer_lock = threading.Lock()

    def send(
        self, peer: socket.socket, first_block: int, hold: Callable[[], AbstractContextManager[PoolBlocks | None]]
    ) -> None:
        """Sends the blocks from `first_block` on. Raises `OSError`.

        `hold` keeps the blocks from being freed while it is entered, and gives None once they have been.
        """
        with hold() as blocks:
            end = len(blocks.names) if blocks else 0
        peer.sendall(max(0, end - first_block).to_bytes(COUNT_BYTES))
        for start in range(first_block, end, len(self._buffer)):
            if not self._buffer_lock.acquire(timeout=_BUFFER_TIMEOUT_S):
                return
            try:
                with hold() as blocks:
                    if not blocks:
                        return
                    names = self._gather(blocks, start, after_steps=blocks.are_in_use and start == first_block)
                peer.sendall(len(names).to_bytes(COUNT_BYTES) + b"".join(names))
                if peer.recv(len(_DONE)) != _DONE:
                    return
            finally:
                self._buffer_lock.release()
            peer.sendall(_DONE)

    def _gather(self, blocks: PoolBlocks, start: int, after_steps: bool) -> Sequence[bytes]:
        """Fills the buffer with the blocks from `start` on, and returns the names of those that fit."""
        span = slice(start, start + len(self._buffer))
        with self._stream.copying(after_steps):
            ids = upload(np.array(blocks.block_ids[span], np.int64), self.device)
            gathered = blocks.pool.view(torch.uint8).index_select(2, ids)
            self._buffer[: len(ids)].copy_(gathered.movedim(2, 0))
        return blocks.names[span]


class DeviceReceiver:
    """Copies chunks out of senders' buffers, and holds at most `max_bytes` of them.

    A chunk's room is free again once nothing refers to it, so a request that is aborted needs no further care.
    """

    def __init__(self, layout: BlockLayout, device: torch.device, max_bytes: int) -> None:
        """Raises `ValueError` if no block fits a chunk."""
        self._dtype = layout.dtype
        self._shape = _chunk_shape(layout)
        self._device = device
        self._stream = SideStream(device)
        # Every chunk takes its full size, so that torch's allocator can reuse any for any other.
        self._max_chunks = max_bytes // CHUNK_BYTES
        self._chunks: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._chunks_lock = threading.Lock()

    def map(self, handle: Handle) -> Tensor:
        """Returns a sender's buffer. Raises `RuntimeError`, `OSError` or `ValueError`."""
        with self._stream.copying():
            return map_buffer(handle, prod(self._shape), self._device).view(self._shape)

    def receive(self, peer: socket.socket, stream: BinaryIO, buffer: Tensor, total: int) -> Iterator[DeviceEntry]:
        """Yields up to `total` blocks: fewer if the sender stops, or if there is no more room. Raises `OSError`."""
        while total > 0:
            count = read_count(stream)
            if not 0 < count <= len(buffer):
                return
            names = [stream.read(NAME_BYTES) for _ in range(count)]
            chunk = self._copy(buffer, count)
            if chunk is None:
                return
            peer.sendall(_DONE)
            if stream.read(len(_DONE)) != _DONE:
                return
            yield from (DeviceEntry(name, chunk, row) for row, name in enumerate(names))
            total -= count

    def _copy(self, buffer: Tensor, count: int) -> Tensor | None:
        """Returns a copy of the buffer's first blocks, in the pool's type, or None if there is no room for one."""
        with self._stream.copying():
            with self._chunks_lock:
                if len(self._chunks) >= self._max_chunks:
                    return None
                try:
                    chunk = torch.empty(self._shape, dtype=torch.uint8, device=self._device)
                except torch.OutOfMemoryError:
                    return None
                self._chunks.add(chunk.untyped_storage())
            self._stream.lend_to_steps(chunk)
            return chunk[:count].copy_(buffer[:count]).view(self._dtype)


def read_count(stream: BinaryIO) -> int:
    """Reads a number. Raises `OSError` if the peer has closed the connection."""
    data = stream.read(COUNT_BYTES)
    if len(data) < COUNT_BYTES:
        raise ConnectionError("the other replica closed the connection")
    return int.from_bytes(data)
