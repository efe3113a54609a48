"""What the simulator asks of a cost model."""

from dataclasses import dataclass
from typing import Protocol

from testbed.policy.plan import Plan
from testbed.policy.request import NEVER


class StepCost(Protocol):
    def step_ns(self, plan: Plan) -> int:
        """How long a step takes: at least 1."""

    def decode_ramp(self, decodes: int, context: int) -> tuple[int, int, int]:
        """Prices a stretch of decode-only steps, whose context starts at `context` and grows by `decodes`.

        Returns the first step's duration, how much longer each step is than the one before, and for how
        many steps that holds. These must equal what `step_ns` gives for each step, to the nanosecond.
        """

    def front_end_ns(self, prompt_tokens: int) -> int:
        """The time from sending a request until the scheduler has it."""


@dataclass(frozen=True)
class FixedStep:
    """Every step takes the same time, and nothing else takes any."""

    duration_ns: int

    def step_ns(self, plan: Plan) -> int:
        return self.duration_ns

    def decode_ramp(self, decodes: int, context: int) -> tuple[int, int, int]:
        return self.duration_ns, 0, NEVER

    def front_end_ns(self, prompt_tokens: int) -> int:
        return 0
