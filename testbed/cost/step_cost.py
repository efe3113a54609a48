"""What the simulator asks of a cost model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from testbed.policy.core.output import DecodeSpan, SchedulerOutput
from testbed.policy.request import NEVER


class StepCost(Protocol):
    """A cost model: the time of each step that a scheduler plans."""

    def step_ns(self, plan: SchedulerOutput) -> int:
        """Returns how long a step takes, which is at least 1."""

    def decode_ramp(self, span: DecodeSpan) -> tuple[int, int, int]:
        """Returns the duration of a span's first step, how much longer each next one is, and for how many steps.

        These must equal what `step_ns` gives for each step, to the nanosecond.
        """

    def front_end_ns(self, prompt_tokens: int) -> int:
        """Returns the time from sending a request until the scheduler has it."""

    def stages_ns(self, plans: Sequence[SchedulerOutput], stages: int) -> list[int]:
        """Returns how long each pipeline stage takes over one step of ranks in lockstep.

        For one plan of an engine by itself, these add up to `step_ns`.
        """
        return even_split(max(map(self.step_ns, plans)), stages)


def even_split(total_ns: int, parts: int) -> list[int]:
    """Splits a time into whole nanoseconds that add up to it."""
    return [total_ns * (part + 1) // parts - total_ns * part // parts for part in range(parts)]


def context_ns(decodes: int, context: int, token_ns: float) -> tuple[int, int]:
    """Returns the time to read `context` tokens, and how much it grows when each of `decodes` requests adds one.

    It is rounded so that the growth is the same whole number in every step.
    """
    if not decodes:
        return 0, 0
    mean_context, remainder = divmod(context, decodes)
    growth_ns = round(decodes * token_ns)
    return mean_context * growth_ns + round(remainder * token_ns), growth_ns


@dataclass(frozen=True)
class FixedStep(StepCost):
    """The cost model of `--step-time`: every step takes the same time, and nothing else takes any."""

    duration_ns: int

    def step_ns(self, plan: SchedulerOutput) -> int:
        return self.duration_ns

    def decode_ramp(self, span: DecodeSpan) -> tuple[int, int, int]:
        return self.duration_ns, 0, NEVER

    def front_end_ns(self, prompt_tokens: int) -> int:
        return 0
