"""Belady's rule, as the bound that other policies are measured against."""

from testbed.policy.context import PolicyContext
from testbed.policy.eviction.base import CachedRun, EvictionPolicy
from testbed.policy.kv_cache.keys import GroupKey
from testbed.policy.oracle import NextUse, OracleView
from testbed.policy.ranking import Ranking
from testbed.policy.request import NEVER


class FarthestNextUse(EvictionPolicy):
    """The blocks whose next use is farthest away go first. It is the best possible for one request at a time."""

    oracle = True

    def __init__(self, context: PolicyContext) -> None:
        assert context.future is not None
        self._future = context.future
        self._view = OracleView(context.future)
        self._block_size = context.config.block_size
        # A run is ranked by its last block. Those before may be needed sooner, but never later.
        self._ranking: Ranking[CachedRun] = Ranking()
        self._ranked_turns: dict[CachedRun, int] = {}
        # Runs by the turn that they are kept for, which may go to another replica or be rejected.
        self._kept_for: dict[int, list[CachedRun]] = {}

    def admitted(self, request_id: int) -> None:
        self._future.passed(request_id)
        for turn in self._view.catch_up():
            for run in self._kept_for.pop(turn, ()):
                if self._ranked_turns.get(run) == turn:
                    self.released(run)

    def released(self, run: CachedRun) -> None:
        turn = self._ranked_turns[run] = self._next_use(run).turn
        self._ranking.put(run, (-turn, -run.start))
        if turn != NEVER:
            self._kept_for.setdefault(turn, []).append(run)

    def reused(self, run: CachedRun) -> None:
        self._ranking.remove(run)
        del self._ranked_turns[run]

    evicted = reused

    def victim(self) -> CachedRun:
        while True:
            run = self._ranking.first()
            if self._next_use(run).turn == self._ranked_turns[run]:
                return run
            # Its rank is out of date.
            self.released(run)

    def portion(self, run: CachedRun) -> int:
        needed_sooner = self._next_use(run).earlier_tokens // self._block_size
        return run.end - max(run.start, needed_sooner)

    def _next_use(self, run: CachedRun) -> NextUse:
        identity = run.key.key if isinstance(run.key, GroupKey) else run.key
        return self._view.next_use(identity, run.end * self._block_size)
