"""What the simulator asks of a cost model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from testbed.policy.core.output import DecodeSpan, SchedulerOutput
from testbed.policy.request import NEVER


class StepCost(Protocol):
    def step_ns(self, plan: SchedulerOutput) -> int:
        """How long a step takes: at least 1."""

    def decode_ramp(self, stretch: DecodeSpan) -> tuple[int, int, int]:
        """The duration of a stretch's first step, how much longer each next one is, and for how many steps.

        These must equal what `step_ns` gives for each step, to the nanosecond.
        """

    def front_end_ns(self, prompt_tokens: int) -> int:
        """The time from sending a request until the scheduler has it."""

    def stages_ns(self, plans: Sequence[SchedulerOutput], stages: int) -> list[int]:
        """How long each pipeline stage takes over one step of ranks in lockstep.

        For one plan of an engine by itself, these add up to `step_ns`.
        """
        return even_split(max(map(self.step_ns, plans)), stages)


def even_split(total_ns: int, parts: int) -> list[int]:
    return [total_ns * (part + 1) // parts - total_ns * part // parts for part in range(parts)]


def context_ns(decodes: int, context: int, token_ns: float) -> tuple[int, int]:
    """The time to read `context` tokens, and how much it grows when each of `decodes` requests adds one.

    It is rounded so that the growth is the same whole number in every step.
    """
    if not decodes:
        return 0, 0
    each, rest = divmod(context, decodes)
    growth_ns = round(decodes * token_ns)
    return each * growth_ns + round(rest * token_ns), growth_ns


@dataclass(frozen=True)
class FixedStep(StepCost):
    """Every step takes the same time, and nothing else takes any."""

    duration_ns: int

    def step_ns(self, plan: SchedulerOutput) -> int:
        return self.duration_ns

    def decode_ramp(self, stretch: DecodeSpan) -> tuple[int, int, int]:
        return self.duration_ns, 0, NEVER

    def front_end_ns(self, prompt_tokens: int) -> int:
        return 0
