"""Eviction policies: which cached blocks go when no blank one is left."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol


@dataclass(slots=True, eq=False)
class CachedRun:
    """Blocks `start` to `end` of some prefix. They share a key and their holders. Policies only read it."""

    key: Hashable
    start: int
    end: int
    block_ids: list[int]
    holders: int = 1
    hits: int = 0
    # An earlier run had the same key and position when this one was registered.
    duplicate: bool = False
    # The part that a partial hit cut off the front, which earlier holders still hold.
    head: "CachedRun | None" = None


class EvictionPolicy(Protocol):
    """Orders the runs that nobody holds."""

    def released(self, run: CachedRun) -> None:
        """The last holder let go. A request releases its runs from last to first."""

    def reused(self, run: CachedRun) -> None:
        """A request hit the whole of a released run, so it can no longer be evicted."""

    def victim(self) -> CachedRun:
        """The released run to take blocks from. They come off its end, perhaps only some."""

    def evicted(self, run: CachedRun) -> None:
        """The last block of a victim has gone."""


class LeastRecentlyUsed:
    """vLLM's order: the run that was released longest ago goes first."""

    def __init__(self) -> None:
        self._runs: OrderedDict[CachedRun, None] = OrderedDict()

    def released(self, run: CachedRun) -> None:
        self._runs[run] = None

    def reused(self, run: CachedRun) -> None:
        del self._runs[run]

    def victim(self) -> CachedRun:
        return next(iter(self._runs))

    def evicted(self, run: CachedRun) -> None:
        del self._runs[run]
