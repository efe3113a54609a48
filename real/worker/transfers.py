"""Copies between the host and the device that never make the host wait, but for the one that fetches results."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

# A tensor, or on a CPU an array. A forward pass leaves the caches cold, and to wrap and unwrap one then takes long.
Values = Tensor | np.ndarray
# Waits for a download, and returns its arrays.
Wait = Callable[[], list[np.ndarray]]

_HOST = torch.device("cpu")


def as_array(values: Values) -> np.ndarray:
    """Returns values that are on the host as an array, without copying them."""
    if isinstance(values, np.ndarray):
        return values
    return values.numpy()


def host_buffer(size: int, device: torch.device) -> Values:
    """Allocates int32 on the host, in which to stage a step's inputs for `device`.

    A GPU copies from pinned memory by itself, so the buffer must not be written again until that step has ended.
    """
    if device == _HOST:
        return np.zeros(size, np.int32)
    return torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """Starts to copy an array that only some steps need, and so has no fixed buffer, to the device.

    torch keeps the pinned memory for as long as the copy takes, and reuses it.
    """
    return upload_tensor(torch.from_numpy(np.ascontiguousarray(values)), device)


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Starts to copy a tensor to the device, unless it is there. A copy from memory that is not pinned may wait."""
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def download(results: Sequence[Values], device: torch.device) -> Wait:
    """Starts to copy results to the host.

    The function that it returns waits for them, and so for all earlier work, but for nothing queued later.
    """
    if device == _HOST:
        return lambda: list(map(as_array, results))
    copies = [torch.as_tensor(result).to("cpu", non_blocking=True) for result in results]
    done = None
    if device.type == "cuda":
        done = torch.cuda.current_stream(device).record_event()

    def wait() -> list[np.ndarray]:
        if done:
            done.synchronize()
        return [copy.numpy() for copy in copies]

    return wait


def synchronize(device: torch.device) -> None:
    """Waits for all work that has been queued on the device."""
    wait = download([], device)
    wait()


def as_bytes(tensor: Tensor) -> bytearray:
    """Copies the bytes of a tensor that is on the host."""
    return bytearray(tensor.contiguous().view(torch.uint8).numpy().data)


def from_bytes(data: bytearray, dtype: torch.dtype, row_shape: Sequence[int]) -> Tensor:
    """Returns a view of the bytes, with as many rows as they hold."""
    return torch.frombuffer(data, dtype=dtype).view(-1, *row_shape)
