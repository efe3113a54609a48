"""Moves tensors' memory to the host and back, and leaves every tensor and view as it is."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, UntypedStorage


class WeightOffloader:
    """The tensors must not be used until `restore` has returned."""

    def __init__(self, nested: tuple[Any, ...]) -> None:
        self._kept: list[tuple[UntypedStorage, UntypedStorage]] = []
        storages = [tensor.untyped_storage() for tensor in _tensors(nested)]
        for storage in {own.data_ptr(): own for own in storages}.values():
            self._kept.append((storage, UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)))
            storage.resize_(0)

    def restore(self) -> None:
        """If memory runs out, it can be called again."""
        while self._kept:
            storage, copy = self._kept[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._kept.pop()


def total_bytes(nested: tuple[Any, ...]) -> int:
    return sum(tensor.nbytes for tensor in _tensors(nested))


def _tensors(nested: tuple[Any, ...]) -> Iterator[Tensor]:
    for part in nested:
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, tuple):
            yield from _tensors(part)
