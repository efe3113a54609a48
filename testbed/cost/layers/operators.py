"""A step's device time, operator by operator, summed over the layers."""

from collections.abc import Sequence
from typing import NamedTuple

from testbed.cost.constants import Constants
from testbed.cost.deployment import Deployment, LinearShape
from testbed.cost.formats import ACTIVATION_BYTES, Format
from testbed.cost.kernels import ExpertLoad, Kernels, expert_load, experts_roofline_ns, interpolate, ridge_tokens
from testbed.cost.network import Network
from testbed.cost.step_cost import context_ns
from testbed.policy.core.output import Chunk

# A layer's two norms, its rotary embedding, its cache write and its attention.
_OTHER_KERNELS_PER_LAYER = 5
# Choosing experts, sorting rows, two grouped products, the activation, and summing the results.
_EXPERT_KERNELS = 6


class OperatorTime(NamedTuple):
    name: str
    time_ns: float
    # What limits it: compute, bandwidth, launches, network or host.
    bound: str


class Operators:
    def __init__(self, deployment: Deployment, constants: Constants) -> None:
        self._deployment = deployment
        self._constants = constants
        self._model = model = deployment.model
        self._kernels = kernels = Kernels(deployment.gpu)
        settings = deployment.settings
        self.network = Network(kernels, settings.gpus_per_node, settings.network_gb_s)
        self._linear = self._gemm_curve(deployment.matrices)
        self._head = self._gemm_curve([deployment.head])
        self._expert_layers = model.experts.layers if model.experts else 0
        self._all_reduces = 2 * model.layers * (deployment.tp > 1)
        self.kernel_count = (
            sum(matrix.count * (1 + matrix.format.quantizes_activations) for matrix in deployment.matrices)
            + sum(count for _, count in deployment.mlps)
            + _OTHER_KERNELS_PER_LAYER * model.layers
            + (_EXPERT_KERNELS + 2 * (deployment.lockstep > 1)) * self._expert_layers
            + self._all_reduces
        )

    def _gemm_curve(self, matrices: Sequence[LinearShape]) -> tuple[list[int], list[float]]:
        """Their total time at some batch sizes."""
        constants, sizes, totals = self._constants, list[int](), [0.0]
        for index, matrix in enumerate(matrices):
            sizes, times_ns = self._kernels.gemm(matrix.outputs, matrix.inputs, matrix.format)
            ridge = ridge_tokens(self._deployment.gpu, matrix.format)
            totals = totals if index else [0.0] * len(sizes)
            for at, (size, time_ns) in enumerate(zip(sizes, times_ns, strict=True)):
                arithmetic = min(1.0, size / ridge)
                slowdown = arithmetic * constants.compute_slowdown + (1 - arithmetic) * constants.bandwidth_slowdown
                totals[at] += matrix.count * time_ns * slowdown
        return sizes, totals

    def _gemm_bound(self, form: Format, tokens: int) -> str:
        return "compute" if tokens > ridge_tokens(self._deployment.gpu, form) else "bandwidth"

    def per_token(self, tokens: int) -> list[OperatorTime]:
        """The operators whose time follows from the size of the batch, padding included."""
        deployment, model, kernels = self._deployment, self._model, self._kernels
        row_bytes = tokens * ACTIVATION_BYTES
        # A norm reads and writes both the residual stream and its own input.
        norms_ns = 2 * kernels.elementwise_ns(4 * model.hidden * row_bytes)
        rotary_ns = kernels.elementwise_ns(2 * (deployment.heads + deployment.kv_heads) * model.head_dim * row_bytes)
        small_ns = model.layers * (norms_ns + rotary_ns)
        small_ns += sum(count * kernels.elementwise_ns(3 * width * row_bytes) for width, count in deployment.mlps)
        all_reduce_ns = self._collective_ns(self.network.all_reduce_ns(deployment.tp, model.hidden * row_bytes))
        return [
            OperatorTime(
                "matrix products", interpolate(*self._linear, tokens), self._gemm_bound(deployment.dense_format, tokens)
            ),
            OperatorTime("norms and activations", small_ns, "bandwidth"),
            OperatorTime("all-reduce", self._all_reduces * all_reduce_ns, "network"),
            OperatorTime("gaps between kernels", self.kernel_count * self._constants.kernel_gap_us * 1e3, "launches"),
        ]

    def experts(self, tokens: int, busiest_rank_tokens: int) -> list[OperatorTime]:
        """The routed experts, over the `tokens` of all replicas that share them."""
        deployment, experts = self._deployment, self._model.experts
        if experts is None:
            return []
        parameters, hidden = deployment.expert_parameters, self._model.hidden
        load = expert_load(tokens, experts.count, experts.per_token, deployment.ep, self._constants.expert_skew)
        # Reading follows the experts touched, and arithmetic the rows, so each slowdown scales one of them.
        slowed = ExpertLoad(
            load.experts * self._constants.expert_bandwidth_slowdown,
            load.rows * self._constants.expert_compute_slowdown,
        )
        time_ns = sum(
            layers * self._kernels.experts_ns(form, slowed, parameters, hidden)
            for form, layers in deployment.expert_formats.items()
        )
        commonest_format = deployment.expert_formats.most_common(1)[0][0]
        compute_ns, memory_ns = experts_roofline_ns(deployment.gpu, commonest_format, load, parameters)
        parts = [OperatorTime("experts", time_ns, "compute" if compute_ns > memory_ns else "bandwidth")]
        if deployment.lockstep > 1:
            # A token goes once to each GPU that has any of its experts, and comes back.
            copies = deployment.ep * (1 - (1 - 1 / deployment.ep) ** experts.per_token)
            sent_bytes = busiest_rank_tokens / deployment.tp * copies * hidden * ACTIVATION_BYTES
            one_way_ns = self._collective_ns(self.network.all_to_all_ns(deployment.ep, sent_bytes))
            parts.append(OperatorTime("all-to-all", 2 * experts.layers * one_way_ns, "network"))
        return parts

    def sampling(self, sampled: int) -> list[OperatorTime]:
        """Logits are computed only for the positions that sample."""
        if not sampled:
            return []
        deployment, logits = self._deployment, sampled * self._model.vocab
        # Gathering the logits moves half of what reducing them would.
        gather_ns = self.network.all_reduce_ns(deployment.tp, logits * ACTIVATION_BYTES / 2)
        head_ns = interpolate(*self._head, sampled) + self._collective_ns(gather_ns)
        other_ns = self._kernels.sampling_ns(logits) + sampled * self._constants.device_request_us * 1e3
        return [
            OperatorTime("LM head", head_ns, self._gemm_bound(deployment.head.format, sampled)),
            OperatorTime("sampling", other_ns, "bandwidth"),
        ]

    def _collective_ns(self, time_ns: float) -> float:
        return time_ns and time_ns * self._constants.collective_slowdown + self._constants.collective_wait_us * 1e3


class Attention:
    """Attention's time, which follows from the contexts. Decoding is linear in them, so stretches can be summed."""

    def __init__(self, deployment: Deployment, constants: Constants) -> None:
        model, gpu, heads = deployment.model, deployment.gpu, deployment.heads
        kernels = Kernels(gpu)
        decode, prefill = (
            kernels.attention(phase, deployment.fp8_kv, model.head_dim) for phase in ("decode", "prefill")
        )
        flop_ns = constants.compute_slowdown / (gpu.bf16_tflops * 1e3 * prefill.efficiency)
        read_ns = (
            deployment.layer_kv_bytes * constants.decode_attention_slowdown / (gpu.bandwidth_gb_s * decode.efficiency)
        )
        self._pair_ns = decode_pair_ns = 4 * heads * model.head_dim * flop_ns
        self._cached_token_ns = 0.0
        if latent := model.latent:
            # Decodes attend in the latent space. Prompts first expand their cached context to keys and values.
            decode_pair_ns = 2 * heads * (2 * latent.kv_rank + latent.rope_dim) * flop_ns
            self._pair_ns = 2 * heads * (latent.key_dim + latent.rope_dim + latent.value_dim) * flop_ns
            self._cached_token_ns = 2 * heads * latent.kv_rank * (latent.key_dim + latent.value_dim) * flop_ns
        self.decode_bound = "compute" if decode_pair_ns > read_ns else "bandwidth"
        self._read_ns = read_ns
        self._window = deployment.kv_groups.window
        self._window_layers = deployment.window_layers
        self._full_layers = model.layers - self._window_layers
        self._context_token_ns = max(read_ns, decode_pair_ns)
        self._decode_fixed_ns = model.layers * decode.fixed_ns
        self._decode_request_ns = model.layers * deployment.kv_heads * decode.head_ns
        self._prefill_fixed_ns = model.layers * prefill.fixed_ns
        self._prefill_token_ns = model.layers * heads * prefill.head_ns

    def decode_ns(self, decodes: int, context: int, short: tuple[int, int]) -> tuple[int, int]:
        """The time, and its growth from one step to the next."""
        time_ns, growth_ns = context_ns(decodes, context, self._full_layers * self._context_token_ns)
        if self._window:
            token_ns = self._window_layers * self._context_token_ns
            short_ns, short_growth_ns = context_ns(*short, token_ns)
            time_ns += short_ns + round((decodes - short[0]) * self._window * token_ns)
            growth_ns += short_growth_ns
        return time_ns + round(self._decode_fixed_ns + decodes * self._decode_request_ns), growth_ns

    def prefill_ns(self, chunks: Sequence[Chunk], beside_decodes: bool) -> float:
        """Beside decodes it shares their kernel, and so their fixed cost."""
        total_ns = 0.0 if beside_decodes else self._prefill_fixed_ns
        for chunk in chunks:
            start, tokens, pairs = chunk.start, chunk.tokens, chunk.pairs
            layer_ns = max(pairs * self._pair_ns + start * self._cached_token_ns, (start + tokens) * self._read_ns)
            total_ns += tokens * self._prefill_token_ns + self._full_layers * layer_ns
            if window := self._window:
                behind, behind_start = max(0, start + tokens - window), max(0, start - window)
                pairs -= (behind * (behind + 1) - behind_start * (behind_start + 1)) // 2
                layer_ns = max(pairs * self._pair_ns, (min(start, window) + tokens) * self._read_ns)
                total_ns += self._window_layers * layer_ns
        return total_ns
