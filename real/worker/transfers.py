"""Copies between the host and the device that never make the host wait, but for the one that fetches results."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

# On a CPU it may be an array. A forward pass leaves the caches cold, and to wrap and unwrap one then takes long.
Values = Tensor | np.ndarray

_HOST = torch.device("cpu")


def as_array(values: Values) -> np.ndarray:
    """Of those on the host."""
    return values if isinstance(values, np.ndarray) else values.numpy()


def host_buffer(size: int, device: torch.device) -> Values:
    """A GPU copies from pinned memory by itself, so it must not be written again until that step has ended."""
    if device == _HOST:
        return np.zeros(size, np.int32)
    return torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """For what only some steps need. torch keeps the pinned memory for as long as the copy takes, and reuses it."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def download(results: Sequence[Values], device: torch.device) -> Callable[[], list[np.ndarray]]:
    """Starts the copies. The function waits for them, and so for all earlier work, but for nothing queued later."""
    if device == _HOST:
        return lambda: list(map(as_array, results))
    copies = [torch.as_tensor(own).to("cpu", non_blocking=True) for own in results]
    done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait() -> list[np.ndarray]:
        if done:
            done.synchronize()
        return [copy.numpy() for copy in copies]

    return wait


def as_bytes(tensor: Tensor) -> bytearray:
    """Of one on the host."""
    return bytearray(tensor.contiguous().view(torch.uint8).numpy().data)


def from_bytes(data: bytearray, dtype: torch.dtype, row_shape: Sequence[int]) -> Tensor:
    """A view of it, with as many rows as it holds."""
    return torch.frombuffer(data, dtype=dtype).view(-1, *row_shape)
