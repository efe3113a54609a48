"""Frees the device memory of weights while an engine sleeps."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, UntypedStorage


class WeightOffloader:
    """Moves tensors' memory to the host and back, and leaves every tensor and view as it is.

    The tensors, given in any nesting of tuples, must not be used until `restore` has returned.
    """

    def __init__(self, nested: tuple[Any, ...]) -> None:
        storages = [tensor.untyped_storage() for tensor in _tensors(nested)]
        distinct = {storage.data_ptr(): storage for storage in storages}
        self._offloaded: list[tuple[UntypedStorage, UntypedStorage]] = []
        for storage in distinct.values():
            host_copy = UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            self._offloaded.append((storage, host_copy))
            storage.resize_(0)

    def restore(self) -> None:
        """Moves the memory back to the device. If that runs out, it can be called again."""
        while self._offloaded:
            storage, host_copy = self._offloaded[-1]
            storage.resize_(host_copy.nbytes())
            storage.copy_(host_copy)
            self._offloaded.pop()


def total_bytes(nested: tuple[Any, ...]) -> int:
    """Returns the size of all tensors in any nesting of tuples."""
    return sum(tensor.nbytes for tensor in _tensors(nested))


def _tensors(nested: tuple[Any, ...]) -> Iterator[Tensor]:
    for part in nested:
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, tuple):
            yield from _tensors(part)
