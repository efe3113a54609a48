"""A priority queue from which any item can be removed."""

import heapq
from itertools import count
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class Ranking(Generic[Item]):
    """Of equal ranks, the one put in first comes first."""

    def __init__(self) -> None:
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
        if len(self._heap) > 2 * len(self._tickets) + 64:
            self._heap = [entry for entry in self._heap if self._tickets.get(entry[2]) == entry[1]]
            heapq.heapify(self._heap)

    def remove(self, item: Item) -> None:
        del self._tickets[item]

    def firsts(self, count: int) -> list[Item]:
        """The first `count` items in order, in time that does not grow with the items behind them."""
        entries: list[tuple[Any, int, Item]] = []
        for _ in range(min(count, len(self))):
            self.first()
            entries.append(heapq.heappop(self._heap))
        for entry in entries:
            heapq.heappush(self._heap, entry)
        return [item for _, _, item in entries]

    def first(self) -> Item:
        heap = self._heap
        while self._tickets.get(heap[0][2]) != heap[0][1]:
            heapq.heappop(heap)
        return heap[0][2]
