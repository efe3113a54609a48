"""A buffer on one replica's device that other processes of the machine map, and a stream for copies beside the steps.

A GPU shares it by CUDA IPC, and a CPU by shared memory. Its handle is plain data, and is never pickled.
"""

import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor


class CudaHandle(msgspec.Struct, tag=True):
    """What `cudaIpcOpenMemHandle` needs, and where torch counts the buffer's readers."""

    allocation: bytes
    size_bytes: int
    offset_bytes: int
    counter_file: bytes
    counter_offset: int


class HostHandle(msgspec.Struct, tag=True):
    """An anonymous file that a process has open. It goes with the last process that maps it, even on SIGKILL."""

    pid: int
    descriptor: int


Handle = CudaHandle | HostHandle


def share_buffer(size_bytes: int, device: torch.device) -> tuple[Tensor, Handle]:
    """Allocates bytes that other processes can map. Raises `RuntimeError` or `OSError` where that is not possible."""
    if device.type == "cuda":
        buffer = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        storage: Any = buffer.untyped_storage()
        # The first field is the device. The last two are for an event, which the socket's messages make needless.
        return buffer, CudaHandle(*storage._share_cuda_()[1:6])
    descriptor = os.memfd_create("testbed-kv")
    os.ftruncate(descriptor, size_bytes)
    buffer = torch.frombuffer(mmap.mmap(descriptor, size_bytes), dtype=torch.uint8)
    weakref.finalize(buffer, os.close, descriptor)
    return buffer, HostHandle(os.getpid(), descriptor)


def map_buffer(handle: Handle, size_bytes: int, device: torch.device) -> Tensor:
    """Maps another process's buffer for as long as the result lives. Raises `RuntimeError`, `OSError` or `ValueError`.

    A GPU's is opened on the reader's own `device`, which reaches it by peer access. On the owner's device, this
    process would need a CUDA context there, of several hundred MB that no pool has left room for.
    """
    if isinstance(handle, CudaHandle) != (device.type == "cuda"):
        raise ValueError("only one of the two replicas is on a GPU")
    if isinstance(handle, HostHandle):
        with Path(f"/proc/{handle.pid}/fd/{handle.descriptor}").open("r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), size_bytes), dtype=torch.uint8)
    if handle.size_bytes != size_bytes:
        raise ValueError("the two replicas' blocks differ in size")
    storage_class: Any = torch.UntypedStorage
    storage = storage_class._new_shared_cuda(device.index, *msgspec.structs.astuple(handle), b"", False)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


class SideStream:
    """Runs a transfer's copies beside the engine's steps, which are on the default stream. Any thread may use it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def copying(self, after_steps: bool = False) -> Iterator[None]:
        """Queues the block's work, with `after_steps` behind the steps in flight, and waits for it at the end."""
        if self._stream is None:
            with torch.inference_mode():
                yield
            return
        # A new thread starts on GPU 0.
        torch.cuda.set_device(self._device)
        if after_steps:
            self._stream.wait_stream(torch.cuda.default_stream(self._device))
        try:
            with torch.inference_mode(), torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()

    def lend_to_steps(self, tensor: Tensor) -> None:
        """Keeps a tensor of this stream, once it is freed, from being reused before the steps that read it end."""
        if self._stream is not None:
            tensor.record_stream(torch.cuda.default_stream(self._device))
