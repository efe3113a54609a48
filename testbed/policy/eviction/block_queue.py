"""A first-in, first-out queue that counts the blocks of its items."""

from collections import OrderedDict
from typing import Generic, TypeVar

Item = TypeVar("Item")


class BlockQueue(Generic[Item]):
    """`sizes` has the items in order, each with its blocks, and `blocks` is their sum."""

    def __init__(self) -> None:
        self.sizes: OrderedDict[Item, int] = OrderedDict()
        self.blocks = 0

    def push(self, item: Item, size: int) -> None:
        """Puts an item at the back, wherever it was."""
        self.drop(item)
        self.sizes[item] = size
        self.blocks += size

    def grow(self, item: Item, size: int) -> None:
        """Counts at least `size` blocks for an item, which keeps its place."""
        if size > self.sizes[item]:
            self.blocks += size - self.sizes[item]
            self.sizes[item] = size

    def drop(self, item: Item) -> None:
        self.blocks -= self.sizes.pop(item, 0)

    def first(self) -> Item:
        return next(iter(self.sizes))

    def trim(self, max_blocks: float) -> None:
        """Drops the oldest items until at most `max_blocks` are left."""
        while self.blocks > max_blocks:
            self.drop(self.first())
