"""S3-FIFO (Yang et al., SOSP 2023), over runs of blocks."""

from collections.abc import Hashable
from typing import Annotated

from pydantic import Field

from testbed.policy.context import PolicyContext, Search
from testbed.policy.eviction.base import CachedRun, EvictionPolicy
from testbed.policy.eviction.block_queue import BlockQueue

_MAX_CREDIT = 3


class S3Fifo(EvictionPolicy):
    """New blocks are on trial in a small queue, and only those hit there, or missed soon after, join the main one."""

    def __init__(
        self, context: PolicyContext, small_share: Annotated[float, Field(ge=0, le=1), Search(0.02, 0.9)] = 0.1
    ) -> None:
        self._small_blocks = small_share * context.config.num_blocks
        self._ghost_blocks = context.config.num_blocks
        self._small, self._main = BlockQueue[CachedRun](), BlockQueue[CachedRun]()
        self._ghosts = BlockQueue[Hashable]()
        # For each run seen, the hits that have already bought it another round.
        self._spent: dict[CachedRun, int] = {}

    def released(self, run: CachedRun) -> None:
        if run in self._small.sizes:
            self._small.grow(run, run.end - run.start)
        elif run not in self._main.sizes:
            proven = run in self._spent or (run.key, run.start) in self._ghosts.sizes
            self._ghosts.drop((run.key, run.start))
            self._spent.setdefault(run, 0)
            (self._main if proven else self._small).push(run, run.end - run.start)

    def reused(self, run: CachedRun) -> None:
        """It keeps its place. If it reaches the front while held, it rejoins the main queue when released."""

    def victim(self) -> CachedRun:
        while True:
            queue = self._small if self._small.blocks > self._small_blocks or not self._main.sizes else self._main
            run = queue.first()
            credit = min(run.hits - self._spent[run], _MAX_CREDIT)
            if not (credit or run.holders):
                return run
            queue.drop(run)
            if not run.holders:
                self._spent[run] = run.hits - (credit - 1 if queue is self._main else 0)
                self._main.push(run, run.end - run.start)

    def evicted(self, run: CachedRun) -> None:
        if run in self._small.sizes:
            self._ghosts.push((run.key, run.start), self._small.sizes[run])
            self._ghosts.trim(self._ghost_blocks)
        self._small.drop(run)
        self._main.drop(run)
        del self._spent[run]
