"""vLLM's order."""

from collections import OrderedDict

from testbed.policy.eviction.base import CachedRun, EvictionPolicy


class LeastRecentlyUsed(EvictionPolicy):
    """The blocks that were released longest ago go first."""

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
