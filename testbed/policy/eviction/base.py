"""The eviction policy protocol, and a base class for policies that only rank."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from testbed.policy.ranking import Ranking


@dataclass(slots=True, eq=False)
class CachedRun:
    """Consecutive blocks of one prefix in the prefix cache, which share a key and their holders. It is read-only.

    A run is hashable. It shrinks when blocks are evicted from its end, or when a partial hit cuts off its front.
    """

    # Together with `start`, it names the run's content.
    key: Hashable
    # Positions within the prefix, in blocks. `end` is exclusive.
    start: int
    end: int
    # Empty in the simulator.
    block_ids: list[int]
    # How many requests are using it. At 0 it is released, and may be evicted.
    holders: int = 1
    # How many requests have found it in the cache.
    hits: int = 0
    # An earlier run had the same key and position when this one was registered.
    duplicate: bool = False
    # The part that a partial hit cut off the front, which earlier holders still hold.
    head: "CachedRun | None" = None


class EvictionPolicy(Protocol):
    """Chooses which cached blocks are overwritten when no blank block is left.

    The pool tells the policy of every run that becomes evictable (`released`) or stops being so (`reused`,
    `evicted`), and asks it for a `victim`. A block is of no use without those before it. So if cached runs continue
    a victim, the pool evicts those first, and `evicted` may name a run that was never a victim.
    """

    @abstractmethod
    def released(self, run: CachedRun) -> None:
        """Notes that no request holds a run any more. A request releases its runs from last to first."""

    @abstractmethod
    def reused(self, run: CachedRun) -> None:
        """Notes that a request has hit the whole of a released run, which can no longer be evicted."""

    @abstractmethod
    def victim(self) -> CachedRun:
        """Returns the released run to take blocks from. They come off its end, and it stays until `evicted`."""

    @abstractmethod
    def evicted(self, run: CachedRun) -> None:
        """Notes that the last block of a released run has gone."""

    def portion(self, run: CachedRun) -> int:
        """Returns how many of the victim's blocks may go before the policy is asked again, from 1 to all."""
        return run.end - run.start

    def admitted(self, request_id: int) -> None:
        """Notes that a request has taken its prefix hits, and is about to take free blocks."""
        return


class RankedEviction(EvictionPolicy):
    """Evicts the run of lowest `rank`, and of equal ones the first released. Subclasses write `rank`."""

    _ranking: Ranking[CachedRun]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init__`, so that a subclass's constructor need not call it.
        self = super().__new__(cls)
        self._ranking = Ranking()
        return self

    @abstractmethod
    def rank(self, run: CachedRun) -> Any:
        """Returns any sortable value, such as a number or a tuple. It is called once each time the run is released."""

    def released(self, run: CachedRun) -> None:
        self._ranking.put(run, self.rank(run))

    def reused(self, run: CachedRun) -> None:
        self._ranking.remove(run)

    def victim(self) -> CachedRun:
        return self._ranking.first()

    def evicted(self, run: CachedRun) -> None:
        self._ranking.remove(run)
