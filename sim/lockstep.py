"""Data-parallel ranks that share their experts."""

from collections import deque
from typing import Any

from testbed.sim.engines import SimulatedEngine


class Lockstep(SimulatedEngine):
    """Every rank takes part in every expert layer, so steps start and end together, at the slowest one's pace."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # For each step in flight, the ranks that have requests in it.
        self._busy_ranks: deque[list[int]] = deque()

    def advance(self, until_ns: int) -> None:
        while self.turn_ns is None or self.turn_ns < until_ns:
            end_ns = self.next_change_ns()
            if end_ns is None or end_ns > until_ns:
                return
            self.turn_ns = self._ends_ns.popleft()
            for rank in self._busy_ranks.popleft():
                self._complete(rank, end_ns)
            self._apply_aborts(end_ns)

    def next_change_ns(self) -> int | None:
        now_ns, self.turn_ns = self.turn_ns, None
        while now_ns is not None and len(self._ends_ns) < self.schedulers[0].config.max_plans_in_flight:
            plans = {rank: plan for rank, own in enumerate(self.schedulers) if (plan := own.next_plan(now_ns))}
            if not plans:
                break
            start_ns, end_ns = self._pipeline.enter(list(plans.values()), now_ns)
            for rank, plan in plans.items():
                self._logs[rank].steps.add(plan, start_ns, end_ns - start_ns)
            self._ends_ns.append(end_ns)
            self._busy_ranks.append(list(plans))
        return self._ends_ns[0] if self._ends_ns else None
