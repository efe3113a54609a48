"""Step times, for policies that need them."""

from collections.abc import Callable
from typing import NamedTuple

from testbed.policy.core.output import Chunk, SchedulerOutput
from testbed.policy.request import Request

_ANYONE = Request(-1, 1, 1)


class Batch(NamedTuple):
    """The shape of a step."""

    decodes: int = 0
    # The sum of the lengths that they attend over.
    context: int = 0
    # For each piece of a prompt: the tokens cached before it, and its own.
    prefills: tuple[tuple[int, int], ...] = ()

    def plus(self, start: int, tokens: int) -> "Batch":
        return Batch(self.decodes, self.context, (*self.prefills, (start, tokens)))

    def as_plan(self, window: int) -> SchedulerOutput:
        """Every piece samples, and every decode has the mean context."""
        plan = SchedulerOutput(0)
        plan.decodes, plan.decode_context = self.decodes, self.context
        if self.context < self.decodes * window:
            plan.short = self.decodes, self.context
        plan.prefills = [Chunk(_ANYONE, start, tokens, True) for start, tokens in self.prefills]
        plan.tokens = self.decodes + sum(tokens for _, tokens in self.prefills)
        return plan


class Predictor:
    """The cost model in the simulator, and in the real engine a fit to the steps that it has taken."""

    def __init__(
        self, plan_ns: Callable[[SchedulerOutput], int], window: int = 0, overrun: Callable[[], float] = lambda: 1.0
    ) -> None:
        self._plan_ns = plan_ns
        self._window = window
        self._overrun = overrun

    def overrun(self) -> float:
        """The factor by which a step may well outlast its prediction: 1 in the simulator, where none does."""
        return self._overrun()

    def step_ns(self, batch: Batch) -> int:
        return self._plan_ns(batch.as_plan(self._window))
