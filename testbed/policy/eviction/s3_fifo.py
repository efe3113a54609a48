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
        self._small = BlockQueue[CachedRun]()
        self._main = BlockQueue[CachedRun]()
        # The keys of runs that were recently evicted from the small queue.
        self._ghosts = BlockQueue[Hashable]()
        # For each run seen, the hits that have already bought it another round.
        self._spent_hits: dict[CachedRun, int] = {}

    def released(self, run: CachedRun) -> None:
        if run in self._small.sizes:
            self._small.grow(run, run.end - run.start)
        elif run not in self._main.sizes:
            is_proven = run in self._spent_hits or (run.key, run.start) in self._ghosts.sizes
            self._ghosts.drop((run.key, run.start))
            self._spent_hits.setdefault(run, 0)
            queue = self._main if is_proven else self._small
            queue.push(run, run.end - run.start)

    def reused(self, run: CachedRun) -> None:
        """Leaves the run in its place. If it reaches the front while held, it rejoins the main queue when released."""

    def victim(self) -> CachedRun:
        while True:
            from_small = self._small.blocks > self._small_blocks or not self._main.sizes
            queue = self._small if from_small else self._main
            run = queue.first()
            credit = min(run.hits - self._spent_hits[run], _MAX_CREDIT)
            if not (credit or run.holders):
                return run
            queue.drop(run)
            if not run.holders:
                # A round in the main queue costs one hit, and joining that queue costs all.
                credit_left = 0 if from_small else credit - 1
                self._spent_hits[run] = run.hits - credit_left
                self._main.push(run, run.end - run.start)

    def evicted(self, run: CachedRun) -> None:
        if run in self._small.sizes:
            self._ghosts.push((run.key, run.start), self._small.sizes[run])
            self._ghosts.trim(self._ghost_blocks)
        self._small.drop(run)
        self._main.drop(run)
        del self._spent_hits[run]
