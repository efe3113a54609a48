"""One simulated engine."""

import math
from collections import deque
from collections.abc import Callable

from testbed.cost.step_cost import StepCost
from testbed.policy.plan import Outcome
from testbed.policy.request import NEVER, Request
from testbed.policy.scheduler import Scheduler
from testbed.results.records import ReplicaLog
from testbed.results.steps import stretch_ns

_NO_SURPRISES = Outcome()


class Replica:
    """Takes the turns that a real engine's loop takes, with the cost model saying how long each step lasts.

    It moves only when `advance` is called, so anything that reads or changes it must call that first.
    Between such calls nothing can disturb it, which is what lets it skip repeated decode steps exactly.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        cost: StepCost,
        on_finish: Callable[[Request], None] | None,
        skip: bool = True,
    ) -> None:
        self.scheduler = scheduler
        self.log = ReplicaLog()
        # When the open turn began. In an open turn a step has ended, and the next is not planned yet.
        self.turn_ns: int | None = None
        self._cost = cost
        self._on_finish = on_finish
        self._skips = skip
        # When each plan in flight ends.
        self._ends_ns: deque[int] = deque()
        self._aborts: list[Request] = []

    def add(self, request: Request, now_ns: int) -> None:
        if not self.scheduler.add(request, now_ns):
            self._finished(request)
        elif not self._ends_ns:
            self.turn_ns = now_ns

    def abort(self, request: Request, now_ns: int) -> None:
        """An engine reads its input between steps, so the request ends when the present step does."""
        self._aborts.append(request)
        if self.turn_ns == now_ns:
            self._apply_aborts(now_ns)

    def advance(self, until_ns: int) -> None:
        """Completes every step that ends by `until_ns`. A turn that opens just then waits for arrivals."""
        scheduler, ends_ns = self.scheduler, self._ends_ns
        while True:
            if self.turn_ns is not None:
                if self.turn_ns >= until_ns:
                    return
                if self._skip(self.turn_ns, until_ns):
                    continue
                self._plan(self.turn_ns)
            if not ends_ns or ends_ns[0] > until_ns:
                return
            now_ns = self.turn_ns = ends_ns.popleft()
            for request in scheduler.complete(scheduler.in_flight[0], _NO_SURPRISES, now_ns):
                self._finished(request)
            if self._aborts:
                self._apply_aborts(now_ns)

    def next_change_ns(self) -> int | None:
        """No request ends before this, unless one is added or aborted. Call it after this instant's arrivals."""
        if self.turn_ns is not None:
            turns, decodes, context = self.scheduler.repeats() if self._skips else (0, 0, 0)
            if turns:
                duration_ns, growth_ns, steps = self._cost.decode_ramp(decodes, context)
                if steps:
                    start_ns = self._ends_ns[-1] if self._ends_ns else self.turn_ns
                    return start_ns + stretch_ns(min(turns, steps) - len(self._ends_ns), duration_ns, growth_ns)
            self._plan(self.turn_ns)
        return self._ends_ns[0] if self._ends_ns else None

    def _plan(self, now_ns: int) -> None:
        ends_ns = self._ends_ns
        while plan := self.scheduler.next_plan(now_ns):
            start_ns = ends_ns[-1] if ends_ns else now_ns
            duration_ns = self._cost.step_ns(plan)
            self.log.steps.add(plan, start_ns, duration_ns)
            ends_ns.append(start_ns + duration_ns)
        self.turn_ns = None

    def _skip(self, now_ns: int, until_ns: int) -> bool:
        """Takes at once all the repeating turns that end by `until_ns`. Returns whether there were any."""
        ends_ns = self._ends_ns
        start_ns = ends_ns[-1] if ends_ns else now_ns
        if start_ns > until_ns or not self._skips:
            return False
        turns, decodes, context = self.scheduler.repeats()
        if not turns:
            return False
        duration_ns, growth_ns, steps = self._cost.decode_ramp(decodes, context)
        # Under async scheduling a turn plans one step and completes the one before it.
        lead = len(ends_ns)
        turns = min(turns, steps)
        if start_ns + stretch_ns(turns - lead, duration_ns, growth_ns) > until_ns:
            turns = _steps_within(until_ns - start_ns, duration_ns, growth_ns) + lead
        if not turns or not steps:
            return False
        self.scheduler.skip(turns)
        self.log.steps.add_stretch(start_ns, turns, duration_ns, growth_ns, decodes, context, self.scheduler.load)
        self.turn_ns = start_ns + stretch_ns(turns - lead, duration_ns, growth_ns)
        if lead:
            ends_ns[0] = self.turn_ns + duration_ns + (turns - 1) * growth_ns
        return True

    def _apply_aborts(self, now_ns: int) -> None:
        for request in self._aborts:
            if not request.finish_reason:
                self.scheduler.abort(request, now_ns)
                self._finished(request)
        self._aborts.clear()

    def _finished(self, request: Request) -> None:
        self.log.finished(request)
        if self._on_finish:
            self._on_finish(request)

    def drain(self) -> None:
        self.advance(NEVER)


def _steps_within(time_ns: int, duration_ns: int, growth_ns: int) -> int:
    """The most steps of a ramp that fit in a time: the root of `stretch_ns`, rounded down exactly."""
    if not growth_ns:
        return time_ns // duration_ns
    linear = 2 * duration_ns - growth_ns
    return (math.isqrt(linear * linear + 8 * growth_ns * time_ns) - linear) // (2 * growth_ns)
