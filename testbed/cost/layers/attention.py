"""The device time of attention, from what each layer's mixer says that it reads and computes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from testbed.cost.constants import Constants
from testbed.cost.deployment import Deployment
from testbed.cost.kernels import Kernels
from testbed.cost.step_cost import context_ns
from testbed.models.mixers.base import Mixer
from testbed.policy.core.output import Chunk


@dataclass(frozen=True, slots=True)
class _LayerGroup:
    """Layers with equal mixers, and the times in one of them."""

    layers: int
    window: int
    # To read one token from the cache.
    read_ns: float
    # The mixer's `MixerFlops`, as times.
    prefill_pair_ns: float
    decode_pair_ns: float
    cached_token_ns: float

    @property
    def context_token_ns(self) -> float:
        """The time in all these layers for each token that a decode attends to."""
        return self.layers * max(self.read_ns, self.decode_pair_ns)


class AttentionCost:
    """Attention's time in all layers. That of decodes is linear in their contexts, so spans of steps can be summed."""

    def __init__(self, deployment: Deployment, constants: Constants, kernels: Kernels) -> None:
        groups = [_layer_group(mixer, deployment, constants, kernels) for mixer in deployment.mixers]
        self._full_groups = [group for group in groups if not group.window]
        self._window_groups = [group for group in groups if group.window]
        self._window = deployment.kv_groups.window
        self._full_token_ns = sum(group.context_token_ns for group in self._full_groups)
        self._window_token_ns = sum(group.context_token_ns for group in self._window_groups)
        largest = max(groups, key=lambda group: group.layers)
        self.decode_bound = "compute" if largest.decode_pair_ns > largest.read_ns else "bandwidth"

        # The costs that do not depend on the context, and so not on a window either.
        self._decode_fixed_ns = self._decode_request_ns = 0.0
        self._prefill_fixed_ns = self._prefill_token_ns = 0.0
        for mixer, layers in _without_windows(deployment.mixers).items():
            decode = kernels.attention("decode", deployment.fp8_kv, mixer.head_dim)
            prefill = kernels.attention("prefill", deployment.fp8_kv, mixer.head_dim)
            self._decode_fixed_ns += layers * decode.fixed_ns
            self._decode_request_ns += layers * mixer.kv_heads_per_gpu(deployment.tp) * decode.head_ns
            self._prefill_fixed_ns += layers * prefill.fixed_ns
            self._prefill_token_ns += layers * mixer.heads_per_gpu(deployment.tp) * prefill.head_ns

    def decode_ns(self, decodes: int, context: int, short: tuple[int, int]) -> tuple[int, int]:
        """Returns the time of a step's decodes, and its growth from one step to the next.

        `context` is the sum of their contexts. `short` is the count and that sum for those still within the window.
        """
        time_ns, growth_ns = context_ns(decodes, context, self._full_token_ns)
        if self._window:
            short_decodes, short_context = short
            short_ns, short_growth_ns = context_ns(short_decodes, short_context, self._window_token_ns)
            time_ns += short_ns + round((decodes - short_decodes) * self._window * self._window_token_ns)
            growth_ns += short_growth_ns
        return time_ns + round(self._decode_fixed_ns + decodes * self._decode_request_ns), growth_ns

    def prefill_ns(self, chunks: Sequence[Chunk], beside_decodes: bool) -> float:
        """Returns the time of a step's prompt chunks. Beside decodes they share a kernel, and so its fixed cost."""
        total_ns = 0.0 if beside_decodes else self._prefill_fixed_ns
        for chunk in chunks:
            start = chunk.start
            tokens = chunk.tokens
            pairs = chunk.pairs
            chunk_ns = tokens * self._prefill_token_ns
            for group in self._full_groups:
                compute_ns = pairs * group.prefill_pair_ns + start * group.cached_token_ns
                chunk_ns += group.layers * max(compute_ns, (start + tokens) * group.read_ns)
            total_ns += chunk_ns
            for group in self._window_groups:
                # How many keys are behind the window of the chunk's last query, and of the query before its first.
                hidden_at_end = max(0, start + tokens - group.window)
                hidden_at_start = max(0, start - group.window)
                hidden_pairs = (hidden_at_end * (hidden_at_end + 1) - hidden_at_start * (hidden_at_start + 1)) // 2
                compute_ns = (pairs - hidden_pairs) * group.prefill_pair_ns
                total_ns += group.layers * max(compute_ns, (min(start, group.window) + tokens) * group.read_ns)
        return total_ns


def _layer_group(mixer: Mixer, deployment: Deployment, constants: Constants, kernels: Kernels) -> _LayerGroup:
    gpu = deployment.gpu
    decode = kernels.attention("decode", deployment.fp8_kv, mixer.head_dim)
    prefill = kernels.attention("prefill", deployment.fp8_kv, mixer.head_dim)
    bytes_per_ns = gpu.bandwidth_gb_s * decode.efficiency
    flop_ns = constants.compute_slowdown / (gpu.bf16_tflops * 1e3 * prefill.efficiency)
    flops = mixer.flops(deployment.tp)
    return _LayerGroup(
        layers=deployment.mixers[mixer],
        window=mixer.window,
        read_ns=deployment.layer_kv_bytes(mixer) * constants.decode_attention_slowdown / bytes_per_ns,
        prefill_pair_ns=flops.prefill_pair * flop_ns,
        decode_pair_ns=flops.decode_pair * flop_ns,
        cached_token_ns=flops.cached_token * flop_ns,
    )


def _without_windows(mixers: Counter[Mixer]) -> Counter[Mixer]:
    merged = Counter[Mixer]()
    for mixer, layers in mixers.items():
        merged[replace(mixer, window=0)] += layers
    return merged
