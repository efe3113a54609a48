"""Popularity before recency."""

from testbed.policy.eviction.base import CachedRun, RankedEviction


class LeastFrequentlyUsed(RankedEviction):
    """The blocks with the fewest hits go first, and of those the oldest."""

    def rank(self, run: CachedRun) -> int:
        return run.hits
