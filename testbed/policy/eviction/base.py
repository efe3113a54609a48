"""The eviction policy protocol, and a base class for policies that only rank."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, Self

from testbed.policy.ranking import Ranking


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
    """Orders the runs that nobody holds.

    A block is of no use without those before it. So if cached runs continue a victim, the pool evicts
    those first, and `evicted` may name a run that was never a victim.
    """

    @abstractmethod
    def released(self, run: CachedRun) -> None:
        """The last holder let go. A request releases its runs from last to first."""

    @abstractmethod
    def reused(self, run: CachedRun) -> None:
        """A request hit the whole of a released run, so it can no longer be evicted."""

    @abstractmethod
    def victim(self) -> CachedRun:
        """The released run to take blocks from. They come off its end, perhaps only some."""

    @abstractmethod
    def evicted(self, run: CachedRun) -> None:
        """The last block of a released run has gone."""

    def portion(self, run: CachedRun) -> int:
        """How many blocks of the victim may go before the policy is asked again."""
        return run.end - run.start

    def admitted(self, request_id: int) -> None:
        """A request has taken its hits, and is about to take free blocks."""
        return


class RankedEviction(EvictionPolicy):
    """Evicts the run of lowest `rank`, and of equal ones the first released."""

    _ranking: Ranking[CachedRun]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here, so that a subclass's constructor need not call ours.
        self = super().__new__(cls)
        self._ranking = Ranking()
        return self

    @abstractmethod
    def rank(self, run: CachedRun) -> Any:
        """Any sortable value. It is asked for each time the run is released."""

    def released(self, run: CachedRun) -> None:
        self._ranking.put(run, self.rank(run))

    def reused(self, run: CachedRun) -> None:
        self._ranking.remove(run)

    def victim(self) -> CachedRun:
        return self._ranking.first()

    def evicted(self, run: CachedRun) -> None:
        self._ranking.remove(run)
