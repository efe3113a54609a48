"""An engine with one scheduler. Nothing disturbs it between two reads, so it can skip repeated steps exactly."""

import math
from typing import Any

from testbed.policy.core.fast_forward import fast_forward, next_decode_span
from testbed.policy.core.output import DecodeSpan
from testbed.results.steps import stretch_ns
from testbed.sim.engines import SimulatedEngine


class SingleRankEngine(SimulatedEngine):
    def __init__(self, *arguments: Any, skip: bool) -> None:
        super().__init__(*arguments)
        self._scheduler = self.schedulers[0]
        self._steps = self._logs[0].steps
        self._skips = skip
        self._depth = self._scheduler.config.max_plans_in_flight
        # The stretch that `next_change_ns` found at the open turn. Nothing changes an engine before it has advanced.
        self._foreseen: tuple[DecodeSpan, tuple[int, int, int]] | None = None
        self._pipelined = self._scheduler.config.pipeline_parallel_size > 1

    def advance(self, until_ns: int) -> None:
        ends_ns, in_flight = self._ends_ns, self._scheduler.in_flight
        while True:
            if (now_ns := self.turn_ns) is not None:
                if now_ns >= until_ns:
                    return
                # No stretch starts before the step in flight is one of plain decodes.
                if self._skips and not (in_flight and in_flight[0].receivers):
                    now_ns = self.turn_ns = self._skip(now_ns, until_ns)
                    if now_ns == until_ns:
                        return
                self._plan(now_ns)
            if not ends_ns or ends_ns[0] > until_ns:
                return
            now_ns = self.turn_ns = ends_ns.popleft()
            self._complete(0, now_ns)
            if self._aborts:
                self._apply_aborts(now_ns)

    def next_change_ns(self) -> int | None:
        if self.turn_ns is not None:
            if self._skips and (stretch := next_decode_span(self._scheduler)):
                duration_ns, growth_ns, steps = ramp = self._cost.decode_ramp(stretch)
                if steps:
                    self._foreseen = stretch, ramp
                    start_ns = self._ends_ns[-1] if self._ends_ns else self.turn_ns
                    return start_ns + stretch_ns(min(stretch.turns, steps) - len(self._ends_ns), duration_ns, growth_ns)
            self._plan(self.turn_ns)
        return self._ends_ns[0] if self._ends_ns else None

    def _plan(self, now_ns: int) -> None:
        ends_ns = self._ends_ns
        while plan := self._scheduler.next_plan(now_ns):
            if self._pipelined:
                start_ns, end_ns = self._pipeline.enter([plan], now_ns)
            else:
                start_ns = ends_ns[-1] if ends_ns else now_ns
                end_ns = start_ns + self._cost.step_ns(plan)
            self._steps.add(plan, start_ns, end_ns - start_ns)
            ends_ns.append(end_ns)
            if len(ends_ns) == self._depth:
                break
        self.turn_ns = None

    def _skip(self, now_ns: int, until_ns: int) -> int:
        """Takes at once the repeating turns that end by `until_ns`. Returns when the turn after them opens."""
        ends_ns = self._ends_ns
        start_ns = ends_ns[-1] if ends_ns else now_ns
        foreseen, self._foreseen = self._foreseen, None
        if start_ns > until_ns or not (stretch := foreseen[0] if foreseen else next_decode_span(self._scheduler)):
            return now_ns
        duration_ns, growth_ns, steps = foreseen[1] if foreseen else self._cost.decode_ramp(stretch)
        # Under async scheduling a turn plans one step and completes the one before it.
        lead = len(ends_ns)
        turns = min(stretch.turns, steps, _steps_within(until_ns - start_ns, duration_ns, growth_ns) + lead)
        if not turns:
            return now_ns
        fast_forward(self._scheduler, turns)
        self._steps.add_stretch(stretch, start_ns, turns, duration_ns, growth_ns, self._scheduler.load)
        now_ns = start_ns + stretch_ns(turns - lead, duration_ns, growth_ns)
        if lead:
            ends_ns[0] = now_ns + duration_ns + (turns - 1) * growth_ns
        return now_ns


def _steps_within(time_ns: int, duration_ns: int, growth_ns: int) -> int:
    """The most steps of a ramp that fit in a time: the root of `stretch_ns`, rounded down exactly."""
    if not growth_ns:
        return time_ns // duration_ns
    linear = 2 * duration_ns - growth_ns
    return (math.isqrt(linear * linear + 8 * growth_ns * time_ns) - linear) // (2 * growth_ns)
