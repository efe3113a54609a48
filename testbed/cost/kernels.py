"""The time of one kernel on one GPU: a roofline, with efficiencies fitted to measured kernels.

Times are in nanoseconds. A bandwidth in GB/s is also one in bytes a nanosecond.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from testbed.cost.formats import ACTIVATION_BYTES, WeightFormat, weight_format
from testbed.cost.gpus import GPUS, Gpu

CURVES_FILE = Path(__file__).parent / "data" / "kernels.json"


@cache
def fitted_curves() -> dict[str, Any]:
    return dict(json.loads(CURVES_FILE.read_bytes()))


def interpolate(xs: list[int], ys: list[float], x: float) -> float:
    """Returns y at `x`: linear between the points, level before the first, and in proportion after the last."""
    index = bisect_left(xs, x)
    if index == 0:
        return ys[0]
    if index == len(xs):
        return ys[-1] * x / xs[-1]
    share = (x - xs[index - 1]) / (xs[index] - xs[index - 1])
    return ys[index - 1] + share * (ys[index] - ys[index - 1])


class RooflineTimes(NamedTuple):
    """A kernel's two lower bounds, as numbers or as arrays."""

    # For the arithmetic at peak.
    compute_ns: Any
    # For the reads and writes at full bandwidth.
    memory_ns: Any


def gemm_roofline_ns(gpu: Gpu, fmt: WeightFormat, tokens: Any, outputs: Any, inputs: Any) -> RooflineTimes:
    """Returns the bounds of a matrix product. The sizes may be arrays."""
    flops = 2 * tokens * outputs * inputs
    moved_bytes = outputs * inputs * fmt.weight_bytes + tokens * (outputs + inputs) * ACTIVATION_BYTES
    return RooflineTimes(flops / (fmt.peak_tflops * 1e3), moved_bytes / gpu.bandwidth_gb_s)


def ridge_tokens(gpu: Gpu, fmt: WeightFormat) -> float:
    """Returns the batch size at which a product's arithmetic takes as long as reading its weights."""
    return fmt.peak_tflops * 1e3 * fmt.weight_bytes / (2 * gpu.bandwidth_gb_s)


class ExpertLoad(NamedTuple):
    """What the busiest GPU has to do in one expert layer."""

    # How many of its experts get any token.
    experts: float
    # Pairs of a token and one of its experts.
    rows: float


def expert_load(tokens: int, num_experts: int, per_token: int, ep: int, skew: float) -> ExpertLoad:
    """Returns the expected load of a step of `tokens`.

    Experts' popularity is Gamma distributed, with `skew` as its coefficient of variation.
    """
    share = per_token / num_experts
    variance = skew**2
    idle_chance = 0.0
    if share != 1:
        idle_chance = (1 - share) * (1 - (tokens - 1) * math.log1p(-share) * variance) ** (-1 / variance)
    local_experts = num_experts / ep
    rows = tokens * per_token / ep
    # The step waits for the busiest of the GPUs: the expected largest of `ep` normal draws.
    z_score = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))
    active = local_experts * (1 - idle_chance) + z_score * math.sqrt(local_experts * idle_chance * (1 - idle_chance))
    rows += z_score * math.sqrt(rows + rows**2 * variance / local_experts)
    return ExpertLoad(min(active, math.ceil(local_experts)), min(rows, tokens * per_token))


def experts_roofline_ns(gpu: Gpu, fmt: WeightFormat, load: ExpertLoad, parameters: float) -> RooflineTimes:
    """Returns the bounds of one layer's experts, which have `parameters` each."""
    flops = 2 * load.rows * parameters
    read_bytes = load.experts * parameters * fmt.weight_bytes
    return RooflineTimes(flops / (fmt.peak_tflops * 1e3), read_bytes / gpu.bandwidth_gb_s)


def experts_time_ns(curve: Any, compute_ns: Any, memory_ns: Any, shuffle_ns: Any) -> Any:
    """Returns the time of one layer's experts on a fitted curve.

    Some experts have many rows while others have few, so the roofline's corner is rounded.
    """
    fixed_ns, compute_efficiency, bandwidth_efficiency, sharpness, shuffles = curve
    corner = (compute_ns / compute_efficiency) ** sharpness + (memory_ns / bandwidth_efficiency) ** sharpness
    return fixed_ns + corner ** (1 / sharpness) + shuffles * shuffle_ns


class GemmCurve(NamedTuple):
    """A matrix product's time at each of some batch sizes."""

    sizes: list[int]
    times_ns: list[float]


class AttentionCurve(NamedTuple):
    """The fitted terms of an attention kernel."""

    fixed_ns: float
    # For each KV head of each decoding request, or each query head of each prompt token.
    head_ns: float
    # A share of the bandwidth for decodes, and of the 16-bit peak for prompts.
    efficiency: float


class Kernels:
    """The fitted kernel curves of one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._shared = fitted_curves()["shared"]
        self._curves = fitted_curves()[gpu.key]

    def gemm(self, outputs: float, inputs: float, fmt: WeightFormat) -> GemmCurve:
        table = self._first_fitted("gemm", fmt.curves)
        tokens, fixed_ns, depth_ns, efficiency = np.array(self._curves["gemm"][table]).T
        # Efficiency dips around the ridge, so a borrowed curve is shifted to put its ridge on this GPU's and format's.
        measured_gpu = GPUS[self.gpu.key]
        shift = ridge_tokens(measured_gpu, weight_format(table, measured_gpu)) / ridge_tokens(self.gpu, fmt)
        efficiency = np.interp(np.log(tokens * shift), np.log(tokens), efficiency)
        roofline_ns = np.maximum(*gemm_roofline_ns(self.gpu, fmt, tokens, outputs, inputs))
        times_ns = fixed_ns + depth_ns * inputs + roofline_ns / efficiency
        # A batch can always be padded, so it never takes longer than a larger one.
        times_ns = np.minimum.accumulate(times_ns[::-1])[::-1]
        return GemmCurve(tokens.astype(int).tolist(), times_ns.tolist())

    def attention(self, phase: str, fp8_kv: bool, head_dim: int) -> AttentionCurve:
        """Returns the nearest fitted curve for `phase`, which is decode or prefill."""
        size = 64 if head_dim <= 64 else 128
        names = [f"none/{size}", "none/128"]
        if fp8_kv:
            names.insert(0, f"fp8/{size}")
        return AttentionCurve(*self._curves[phase][self._first_fitted(phase, names)])

    def experts_ns(self, fmt: WeightFormat, load: ExpertLoad, parameters: float, hidden_size: int) -> float:
        """Returns the time of one layer's experts, which have `parameters` each."""
        curve = self._curves["experts"][self._first_fitted("experts", fmt.curves)]
        compute_ns, memory_ns = experts_roofline_ns(self.gpu, fmt, load, parameters)
        shuffle_ns = load.rows * hidden_size * ACTIVATION_BYTES / self.gpu.bandwidth_gb_s
        return float(experts_time_ns(curve, compute_ns, memory_ns, shuffle_ns))

    def elementwise_ns(self, moved_bytes: float) -> float:
        fixed_ns, efficiency = self._shared["elementwise"]
        return float(fixed_ns + moved_bytes / (self.gpu.bandwidth_gb_s * efficiency))

    def sampling_ns(self, logits: float) -> float:
        fixed_ns, bytes_per_logit = self._shared["sampling"]
        return float(fixed_ns + logits * bytes_per_logit / self.gpu.bandwidth_gb_s)

    def intra_node_ns(self, gpus: int, sent_bytes: float) -> float:
        """Returns the time of a collective within a node, in which each GPU sends `sent_bytes`.

        It takes the faster of two algorithms: one with little latency, and one with more bandwidth.
        """
        measured_gpus = next((size for size in (2, 4) if gpus <= size), 8)
        algorithms = self._curves["all_reduce"][str(measured_gpus)]
        link_gb_s = self.gpu.interconnect_gb_s
        return float(min(latency_ns + sent_bytes / (link_gb_s * efficiency) for latency_ns, efficiency in algorithms))

    def _first_fitted(self, kernel: str, names: Sequence[str]) -> str:
        """Returns the first of `names` for which this GPU has a curve of that kernel."""
        return next(name for name in names if name in self._curves[kernel])
