"""Step times from a device profile."""

from testbed.cost.kernels import interpolate
from testbed.cost.profile import StepTimes
from testbed.cost.step_cost import StepCost, context_ns
from testbed.policy.core.output import DecodeSpan, SchedulerOutput
from testbed.policy.request import NEVER


class MeasuredSteps(StepCost):
    def __init__(self, times: StepTimes) -> None:
        self._times = times
        self._tokens = [size for size, _ in times.tokens], [time_ns for _, time_ns in times.tokens]
        self._sampled = [size for size, _ in times.sampled], [time_ns for _, time_ns in times.sampled]

    def step_ns(self, plan: SchedulerOutput) -> int:
        sampled = plan.decodes + plan.drafts + sum(chunk.samples for chunk in plan.prefills)
        prefill_ns = round(sum(chunk.pairs for chunk in plan.prefills) * self._times.prefill_pair_ns)
        decode_ns, _ = context_ns(plan.decodes, plan.decode_context, self._times.context_token_ns)
        return self._dense_ns(plan.tokens, sampled) + prefill_ns + decode_ns

    def decode_ramp(self, stretch: DecodeSpan) -> tuple[int, int, int]:
        decode_ns, growth_ns = context_ns(stretch.decodes, stretch.decode_context, self._times.context_token_ns)
        return self._dense_ns(stretch.decodes, stretch.decodes) + decode_ns, growth_ns, NEVER

    def front_end_ns(self, prompt_tokens: int) -> int:
        return round(self._times.front_end_ns)

    def _dense_ns(self, tokens: int, sampled: int) -> int:
        head_ns = interpolate(*self._sampled, sampled) if sampled else 0
        return max(1, round(interpolate(*self._tokens, tokens) + head_ns))
