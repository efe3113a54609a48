"""Data-parallel ranks that share their experts."""

from collections import deque
from typing import Any

from testbed.sim.engines import SimulatedEngine


class LockstepEngine(SimulatedEngine):
    """Starts and ends all ranks' steps together, at the slowest one's pace, since all take part in each MoE layer."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # For each step in flight, the ranks that have requests in it.
        self._busy_ranks: deque[list[int]] = deque()

    def advance(self, until_ns: int) -> None:
        while self.turn_start_ns is None or self.turn_start_ns < until_ns:
            end_ns = self.next_change_ns()
            if end_ns is None or end_ns > until_ns:
                return
            self.turn_start_ns = self._ends_ns.popleft()
            for rank in self._busy_ranks.popleft():
                self._complete(rank, end_ns)
            self._apply_aborts(end_ns)

    def next_change_ns(self) -> int | None:
        if self.turn_start_ns is not None:
            self._plan(self.turn_start_ns)
        return self._ends_ns[0] if self._ends_ns else None

    def _plan(self, now_ns: int) -> None:
        """Closes the open turn, with as many steps as may be in flight."""
        self.turn_start_ns = None
        while len(self._ends_ns) < self.schedulers[0].config.max_plans_in_flight:
            plans = {}
            for rank, scheduler in enumerate(self.schedulers):
                if plan := scheduler.next_plan(now_ns):
                    plans[rank] = plan
            if not plans:
                break
            start_ns, end_ns = self._pipeline.enter(list(plans.values()), now_ns)
            for rank, plan in plans.items():
                self._logs[rank].steps.add(plan, start_ns, end_ns - start_ns)
            self._ends_ns.append(end_ns)
            self._busy_ranks.append(list(plans))
