"""A priority queue from which any item can be removed."""

import heapq
from itertools import count
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
# Stale entries are swept out once they outnumber the live ones by this many.
_MAX_EXTRA_STALE_ENTRIES = 64


class Ranking(Generic[Item]):
    """Orders items by rank, lowest first. Of equal ranks, the one put in first comes first."""

    def __init__(self) -> None:
        # Entries are (rank, ticket, item).
        self._heap: list[tuple[Any, int, Item]] = []
        # A heap cannot delete from its middle, so an entry counts only while its ticket is here.
        self._tickets: dict[Item, int] = {}
        self._counter = count()

    def __len__(self) -> int:
        return len(self._tickets)

    def __contains__(self, item: Item) -> bool:
        return item in self._tickets

    def put(self, item: Item, rank: Any) -> None:
        """Adds an item, or moves it."""
        ticket = self._tickets[item] = next(self._counter)
        heapq.heappush(self._heap, (rank, ticket, item))
        if len(self._heap) > 2 * len(self._tickets) + _MAX_EXTRA_STALE_ENTRIES:
            self._drop_stale_entries()

    def remove(self, item: Item) -> None:
        del self._tickets[item]

    def firsts(self, count: int) -> list[Item]:
        """Returns the first `count` items in order, in time that does not grow with the items behind them."""
        entries: list[tuple[Any, int, Item]] = []
        for _ in range(min(count, len(self))):
            self.first()
            entries.append(heapq.heappop(self._heap))
        for entry in entries:
            heapq.heappush(self._heap, entry)
        return [item for _, _, item in entries]

    def first(self) -> Item:
        """Returns the item of lowest rank, and leaves it in. There must be one."""
        while True:
            _, ticket, item = self._heap[0]
            if self._tickets.get(item) == ticket:
                return item
            heapq.heappop(self._heap)

    def _drop_stale_entries(self) -> None:
        self._heap = [(rank, ticket, item) for rank, ticket, item in self._heap if self._tickets.get(item) == ticket]
        heapq.heapify(self._heap)
