"""Belady's rule, as the bound that other policies are measured against."""

from testbed.policy.context import PolicyContext
from testbed.policy.eviction.base import CachedRun, EvictionPolicy
from testbed.policy.kv_cache.keys import GroupKey
from testbed.policy.oracle import OracleView
from testbed.policy.ranking import Ranking
from testbed.policy.request import NEVER


class FarthestNextUse(EvictionPolicy):
    """The blocks whose next use is farthest away go first. It is the best possible for one request at a time."""

    oracle = True

    def __init__(self, context: PolicyContext) -> None:
        assert context.future is not None
        self._future = context.future
        self._outlook = OracleView(context.future)
        self._block_size = context.config.block_size
        # A run is ranked by its last block. Those before may be needed sooner, but never later.
        self._ranking: Ranking[CachedRun] = Ranking()
        self._ranked_turns: dict[CachedRun, int] = {}
        # Runs by the turn that they are kept for, which may go to another replica or be rejected.
        self._kept_for: dict[int, list[CachedRun]] = {}

    def admitted(self, request_id: int) -> None:
        self._future.passed(request_id)
        for turn in self._outlook.catch_up():
            for run in self._kept_for.pop(turn, ()):
                if self._ranked_turns.get(run) == turn:
                    self.released(run)

    def released(self, run: CachedRun) -> None:
        turn = self._ranked_turns[run] = self._next_use(run)[0]
        self._ranking.put(run, (-turn, -run.start))
        if turn != NEVER:
            self._kept_for.setdefault(turn, []).append(run)

    def reused(self, run: CachedRun) -> None:
        self._ranking.remove(run)
        del self._ranked_turns[run]

    evicted = reused

    def victim(self) -> CachedRun:
        while self._next_use(run := self._ranking.first())[0] != self._ranked_turns[run]:
            self.released(run)
        return run

    def portion(self, run: CachedRun) -> int:
        return run.end - max(run.start, self._next_use(run)[1] // self._block_size)

    def _next_use(self, run: CachedRun) -> tuple[int, int]:
        identity = run.key.key if isinstance(run.key, GroupKey) else run.key
        return self._outlook.next_use(identity, run.end * self._block_size)
