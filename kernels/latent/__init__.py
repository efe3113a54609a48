"""The kernels of latent attention, with a module for each back end. Each has the members of `LatentKernels`.

A layer's cache is `[1, blocks, block_size, width]`. A token's entry is its latent, followed by its rotated key. Queries
are in that same space, so an entry is every head's key, and its latent every head's value.
"""

from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from testbed.kernels.interface import AttentionBatch


class LatentKernels(Protocol):
    """Writes and reads one layer's compressed cache."""

    def store(self, entries: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Writes `[T, width]` entries to their slots."""

    def attend(self, query: Tensor, cache: Tensor, batch: AttentionBatch, rank: int, scale: float) -> Tensor:
        """Returns `[T, heads, rank]` for queries `[T, heads, width]`. `scale` multiplies the scores."""


def latent_kernels(backend_name: str) -> LatentKernels:
    """Returns the kernels for the `KernelBackend` of that name. Only then is its compiler imported."""
    return cast(LatentKernels, import_module(f"{__name__}.{backend_name}"))
