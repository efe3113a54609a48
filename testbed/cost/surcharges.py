"""Time that a step spends beside the model's own pass: copying KV, and drafting."""

from collections.abc import Sequence
from dataclasses import dataclass

from testbed.config.groups.cluster import HOST_LINK_GB_S, SHARED_TIER_GB_S
from testbed.config.settings import Settings
from testbed.config.speculation import Speculation
from testbed.cost.step_cost import StepCost
from testbed.policy.plan import Plan, Stretch


@dataclass(frozen=True)
class Surcharged(StepCost):
    """Neither overlaps with the pass."""

    inner: StepCost
    swap_token_ns: float
    tier_token_ns: float
    draft_cost: float

    def step_ns(self, plan: Plan) -> int:
        return self.inner.step_ns(plan) + self._extra_ns(plan)

    def decode_ramp(self, stretch: Stretch) -> tuple[int, int, int]:
        return self.inner.decode_ramp(stretch)

    def front_end_ns(self, prompt_tokens: int) -> int:
        return self.inner.front_end_ns(prompt_tokens)

    def stages_ns(self, plans: Sequence[Plan], stages: int) -> list[int]:
        first_ns, *others_ns = self.inner.stages_ns(plans, stages)
        return [first_ns + max(map(self._extra_ns, plans)), *others_ns]

    def _extra_ns(self, plan: Plan) -> int:
        extra_ns = plan.tier_tokens * self.tier_token_ns + sum(copy.tokens for copy in plan.copies) * self.swap_token_ns
        if plan.drafts:
            decode_ns = self.inner.decode_ramp(Stretch(1, plan.decodes, plan.decode_context, plan.short))[0]
            extra_ns += max(chunk.drafts for chunk in plan.chunks) * self.draft_cost * decode_ns
        return round(extra_ns)


def ns_per_byte(given_gb_s: float | None, default_gb_s: float, settings: Settings) -> float:
    """Under `--step-time`, only a bandwidth that was given takes time."""
    return 0.0 if settings.step_time and not given_gb_s else 1 / (given_gb_s or default_gb_s)


def with_surcharges(cost: StepCost, settings: Settings, kv_bytes_per_token: int) -> StepCost:
    """Each GPU copies its own `kv_bytes_per_token`, over a link that it has to itself."""
    speculation = Speculation.of(settings)
    if not (speculation or settings.preemption_mode == "swap" or settings.kv_tier != "none"):
        return cost
    host_ns = kv_bytes_per_token * ns_per_byte(settings.host_link_gb_s, HOST_LINK_GB_S, settings)
    shared_ns = kv_bytes_per_token * ns_per_byte(settings.kv_tier_gb_s, SHARED_TIER_GB_S, settings)
    draft_cost = (speculation and speculation.draft_cost) or 0.0
    return Surcharged(cost, host_ns, shared_ns if settings.kv_tier == "shared" else host_ns, draft_cost)
