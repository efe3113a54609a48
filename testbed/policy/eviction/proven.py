"""Recency, with a longer stay for what has been asked for twice."""

from collections.abc import Hashable
from typing import Annotated

from pydantic import Field

from testbed.policy.context import PolicyContext, Search
from testbed.policy.eviction.base import CachedRun, RankedEviction
from testbed.policy.eviction.block_queue import BlockQueue


class ReuseAwareLru(RankedEviction):
    """As `lru`, but blocks that were hit, or computed again after their eviction, stay `stay` pools of releases longer.

    A conversation that has come back once is likelier to come back again, but often after LRU would have dropped it.
    The keys of the last `memory` pools of evicted blocks are remembered.
    """

    def __init__(
        self,
        context: PolicyContext,
        stay: Annotated[float, Field(ge=0, le=1e6), Search(0.25, 8, log=True)] = 2.0,
        memory: Annotated[float, Field(ge=0, le=1e3), Search(1, 16, log=True)] = 6.0,
    ) -> None:
        self._stay_blocks = stay * context.config.num_blocks
        self._ghost_blocks = memory * context.config.num_blocks
        # The keys of recently evicted runs.
        self._ghosts = BlockQueue[Hashable]()
        # The policy's clock.
        self._released_blocks = 0
        self._sizes: dict[CachedRun, int] = {}

    def rank(self, run: CachedRun) -> float:
        self._sizes[run] = run.end - run.start
        self._released_blocks += run.end - run.start
        if run.hits or (run.key, run.start) in self._ghosts.sizes:
            return self._released_blocks + self._stay_blocks
        return self._released_blocks

    def evicted(self, run: CachedRun) -> None:
        super().evicted(run)
        self._ghosts.push((run.key, run.start), self._sizes.pop(run))
        self._ghosts.trim(self._ghost_blocks)
