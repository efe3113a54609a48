"""Step times from the model's sizes and the GPU's datasheet."""

from testbed.cost.deployment import Deployment
from testbed.policy.plan import Plan
from testbed.policy.request import NEVER

COMPUTE_EFFICIENCY = 0.56
BANDWIDTH_EFFICIENCY = 0.85
LAYER_NS = 79_000
FRONT_END_NS = 35_000_000


class Roofline:
    """The matrix products and the attention each take the longer of their arithmetic and their reads."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        model, gpu = deployment.model, deployment.gpu
        self._flop_ns = 1 / (gpu.bf16_tflops * 1e3 * COMPUTE_EFFICIENCY)
        self._byte_ns = 1 / (gpu.bandwidth_gb_s * BANDWIDTH_EFFICIENCY)
        self._pair_ns = 4 * model.layers * model.heads / deployment.tp * model.head_dim * self._flop_ns
        self._context_token_ns = max(self._pair_ns, deployment.kv_bytes_per_token * self._byte_ns)

    def step_ns(self, plan: Plan) -> int:
        sampled, attention_ns = plan.decodes, 0.0
        for chunk in plan.prefills:
            sampled += chunk.samples
            pairs = chunk.tokens * (chunk.start + (chunk.tokens + 1) / 2)
            attention_ns += max(pairs * self._pair_ns, (chunk.start + chunk.tokens) * self._context_token_ns)
        decode_ns = self._decode_attention(plan.decodes, plan.decode_context)[0] if plan.decodes else 0
        return self._dense_ns(plan.tokens, sampled) + round(attention_ns) + decode_ns

    def decode_ramp(self, decodes: int, context: int) -> tuple[int, int, int]:
        attention_ns, growth_ns = self._decode_attention(decodes, context)
        return self._dense_ns(decodes, decodes) + attention_ns, growth_ns, NEVER

    def front_end_ns(self, prompt_tokens: int) -> int:
        return FRONT_END_NS

    def _decode_attention(self, decodes: int, context: int) -> tuple[int, int]:
        each, rest = divmod(context, decodes)
        growth_ns = round(decodes * self._context_token_ns)
        return each * growth_ns + round(rest * self._context_token_ns), growth_ns

    def _dense_ns(self, tokens: int, sampled: int) -> int:
        deployment, model = self._deployment, self._deployment.model
        read_ns = deployment.value_bytes * self._byte_ns
        total_ns = model.layers * LAYER_NS + deployment.layer_parameters * max(2 * tokens * self._flop_ns, read_ns)
        if sampled:
            total_ns += deployment.head_parameters * max(2 * sampled * self._flop_ns, read_ns)
        ring_bytes = 2 * (deployment.tp - 1) / deployment.tp * tokens * model.hidden * deployment.value_bytes
        return round(total_ns + 2 * model.layers * ring_bytes / deployment.gpu.interconnect_gb_s)
