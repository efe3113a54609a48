"""Simulated time: SimPy's event queue over whole nanoseconds, with a stated order for ties."""

from collections.abc import Callable
from enum import IntEnum

import simpy


class Phase(IntEnum):
    """The order of events at one instant. Within a phase, the one set first comes first."""

    COMPLETE = 0
    ARRIVE = 1
    PLAN = 2


_PHASES = len(Phase)


class Timeline:
    def __init__(self) -> None:
        self._env = simpy.Environment()

    def at(self, time_ns: int, phase: Phase, action: Callable[[], None]) -> None:
        """Sets an event. One for an earlier phase of the present instant happens in the present phase."""
        delay = max(0, time_ns * _PHASES + phase - self._env.now)
        self._env.timeout(delay).callbacks.append(lambda _: action())

    def run(self) -> None:
        self._env.run()
