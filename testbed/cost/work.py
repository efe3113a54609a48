"""The arithmetic and the memory traffic that steps cannot do without, to place them on a roofline."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from testbed.config.settings import Settings
from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES
from testbed.errors import InputError

# The names that CUDA gives the GPUs of the catalog.
_CUDA_NAMES = {
    "NVIDIA A100-SXM4-40GB": "a100_sxm_40gb",
    "NVIDIA A100-SXM4-80GB": "a100_sxm_80gb",
    "NVIDIA B200": "b200_sxm",
    "NVIDIA GeForce RTX 4090": "rtx_4090",
    "NVIDIA H100 80GB HBM3": "h100_sxm",
    "NVIDIA H200": "h200_sxm",
    "NVIDIA L40S": "l40s",
}
Column = NDArray[Any]


@dataclass(frozen=True)
class Work:
    """FLOPs and bytes for one GPU's share of all layers. A run stores these fields."""

    # For each token in a step, and each position that samples.
    token_flops: float
    token_bytes: float
    sample_flops: float
    # Read once a step: the dense weights, the LM head if anything samples, and the routed experts that are chosen.
    weight_bytes: float
    head_bytes: float
    expert_bytes: float
    # The chance that an expert is idle in a step of one token.
    expert_idle: float
    # In one layer: for each pair of a query and a key, and each token of context.
    prefill_pair_flops: float
    decode_pair_flops: float
    context_bytes: float
    full_layers: int
    window_layers: int
    window: int
    # From the datasheet, if the device is a known one.
    peak_flops_per_s: float | None
    peak_bytes_per_s: float | None

    @classmethod
    def of(cls, deployment: Deployment) -> Self:
        """Counts the work of a deployment. Where layers differ, the figures for one layer are their mean."""
        model = deployment.model
        matrices = deployment.matrices
        token_flops = sum(2 * matrix.parameters for matrix in matrices)
        expert_bytes = 0.0
        expert_idle = 1.0
        if moe := model.experts:
            parameters = model.num_moe_layers * deployment.expert_parameters / deployment.ep
            token_flops += 2 * parameters * moe.experts_per_token * deployment.lockstep
            layer_bytes = sum(layers * fmt.weight_bytes for fmt, layers in deployment.expert_formats.items())
            expert_bytes = layer_bytes * deployment.expert_parameters * moe.num_experts / deployment.ep
            expert_idle = (1 - moe.experts_per_token / moe.num_experts) ** deployment.lockstep
        mixers = [layer.mixer for layer in model.layers]
        mixer_flops = [mixer.flops(deployment.tp) for mixer in mixers]
        return cls(
            token_flops=token_flops,
            token_bytes=sum((matrix.inputs + matrix.outputs) * matrix.count for matrix in matrices) * ACTIVATION_BYTES,
            sample_flops=2 * deployment.head.parameters,
            weight_bytes=sum(matrix.weight_bytes for matrix in matrices),
            head_bytes=deployment.head.weight_bytes,
            expert_bytes=expert_bytes,
            expert_idle=expert_idle,
            prefill_pair_flops=mean(flops.prefill_pair for flops in mixer_flops),
            decode_pair_flops=mean(flops.decode_pair for flops in mixer_flops),
            context_bytes=mean(map(deployment.layer_kv_bytes, mixers)),
            full_layers=deployment.full_layers,
            window_layers=deployment.window_layers,
            window=model.window,
            peak_flops_per_s=1e12 * deployment.expert_format.peak_tflops,
            peak_bytes_per_s=1e9 * deployment.gpu.bandwidth_gb_s,
        )

    @classmethod
    def of_checkpoint(
        cls, model: str, value_bytes: int, device: str, quantization: str | None, kv_bytes: int
    ) -> Self | None:
        """Counts the work in the formats that the real engine loaded. Returns None if the config omits a size."""
        formats: dict[str, Any] = {"quantization": quantization, "kv_cache_dtype": "bfloat16"}
        try:
            deployment = Deployment.of(Settings(model=model, gpu=_CUDA_NAMES.get(device, "h100"), **formats))
        except InputError:
            return None
        work = cls.of(deployment)
        # The deployment has 16-bit values, and the engine may have others.
        unquantized = ["token_bytes", "head_bytes"]
        if not quantization:
            unquantized += ["weight_bytes", "expert_bytes"]
        changes: dict[str, Any] = {name: getattr(work, name) * value_bytes / ACTIVATION_BYTES for name in unquantized}
        changes["context_bytes"] = work.context_bytes * kv_bytes / ACTIVATION_BYTES
        # The engine widens quantised weights before it multiplies.
        changes["peak_flops_per_s"] = 1e12 * deployment.gpu.bf16_tflops
        if device not in _CUDA_NAMES or value_bytes != ACTIVATION_BYTES:
            changes |= {"peak_flops_per_s": None, "peak_bytes_per_s": None}
        return replace(work, **changes)

    def in_steps(self, steps: Mapping[str, NDArray[Any]]) -> tuple[Column, Column]:
        """Returns the FLOPs and the bytes of the average step of each row. The prompts in a step are taken as one."""

        def column(name: str) -> Column:
            return steps[name].astype(np.float32)

        prefill_tokens = column("prefill_tokens")
        decodes = column("decode_tokens")
        tokens = prefill_tokens + decodes
        samples = column("prefill_samples") + decodes
        # A row has the context of its first step, and each later step adds a token for each decode.
        mean_context = column("decode_context") + decodes * (column("steps") - 1) / 2
        decode_pairs = self._pairs_in_all_layers(mean_context, decodes)
        prefill_pairs = self._pairs_in_all_layers(column("prefill_pairs"), prefill_tokens)

        flops = tokens * self.token_flops + samples * self.sample_flops
        flops += prefill_pairs * self.prefill_pair_flops + decode_pairs * self.decode_pair_flops

        written_bytes = (self.full_layers + self.window_layers) * self.context_bytes
        read_tokens = decode_pairs + prefill_pairs / np.maximum(prefill_tokens, 1)
        moved_bytes = tokens * (self.token_bytes + written_bytes) + np.minimum(samples, 1) * self.head_bytes
        moved_bytes += read_tokens * self.context_bytes + self.weight_bytes
        if self.expert_bytes:
            moved_bytes += self.expert_bytes * (1 - self.expert_idle**tokens)
        return flops, moved_bytes

    def _pairs_in_all_layers(self, pairs: Column, queries: Column) -> Column:
        """Returns the query-key pairs of all layers, given those of one with full attention."""
        total = pairs * self.full_layers
        if self.window_layers:
            total += np.minimum(pairs, queries * self.window) * self.window_layers
        return total
