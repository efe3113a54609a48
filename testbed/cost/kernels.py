"""The time of one kernel on one GPU: a roofline, with efficiencies fitted to measured kernels.

Times are in nanoseconds. A bandwidth in GB/s is also one in bytes a nanosecond.
"""

import json
import math
from bisect import bisect_left
from functools import cache
from itertools import accumulate
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from testbed.cost.formats import ACTIVATION_BYTES, Format, weight_format
from testbed.cost.gpus import GPUS, Gpu

CURVES_FILE = Path(__file__).parent / "data" / "kernels.json"


@cache
def fitted_curves() -> dict[str, Any]:
    return dict(json.loads(CURVES_FILE.read_bytes()))


def interpolate(xs: list[int], ys: list[float], x: float) -> float:
    """Linear between the points, level before the first, and in proportion after the last."""
    index = bisect_left(xs, x)
    if index in (0, len(xs)):
        return ys[0] if index == 0 else ys[-1] * x / xs[-1]
    share = (x - xs[index - 1]) / (xs[index] - xs[index - 1])
    return ys[index - 1] + share * (ys[index] - ys[index - 1])


def gemm_roofline_ns(gpu: Gpu, form: Format, tokens: Any, outputs: Any, inputs: Any) -> tuple[Any, Any]:
    """The time for the arithmetic at peak, and for the reads and writes at full bandwidth."""
    moved_bytes = outputs * inputs * form.weight_bytes + tokens * (outputs + inputs) * ACTIVATION_BYTES
    return 2 * tokens * outputs * inputs / (form.peak_tflops * 1e3), moved_bytes / gpu.bandwidth_gb_s


def ridge_tokens(gpu: Gpu, form: Format) -> float:
    """The batch at which a product's arithmetic takes as long as reading its weights."""
    return form.peak_tflops * 1e3 * form.weight_bytes / (2 * gpu.bandwidth_gb_s)


class ExpertLoad(NamedTuple):
    """What the busiest GPU has to do in one expert layer."""

    experts: float
    rows: float


def expert_load(tokens: int, count: int, per_token: int, ep: int, skew: float) -> ExpertLoad:
    """Experts' popularity is Gamma distributed, with `skew` as its coefficient of variation."""
    share, variance = per_token / count, skew**2
    missed = 0.0 if share == 1 else (1 - share) * (1 - (tokens - 1) * math.log1p(-share) * variance) ** (-1 / variance)
    held, rows = count / ep, tokens * per_token / ep
    # The step waits for the unluckiest of the GPUs: the expected largest of `ep` normal draws.
    luck = NormalDist().inv_cdf((ep - 0.375) / (ep + 0.25))
    touched = held * (1 - missed) + luck * math.sqrt(held * missed * (1 - missed))
    rows += luck * math.sqrt(rows + rows**2 * variance / held)
    return ExpertLoad(min(touched, math.ceil(held)), min(rows, tokens * per_token))


def experts_roofline_ns(gpu: Gpu, form: Format, load: ExpertLoad, parameters: float) -> tuple[float, float]:
    """As `gemm_roofline_ns`, for experts of `parameters` each."""
    return 2 * load.rows * parameters / (
        form.peak_tflops * 1e3
    ), load.experts * parameters * form.weight_bytes / gpu.bandwidth_gb_s


def experts_time_ns(curve: Any, compute_ns: Any, memory_ns: Any, shuffle_ns: Any) -> Any:
    """Some experts have many rows while others have few, so the roofline's corner is rounded."""
    fixed_ns, compute_efficiency, bandwidth_efficiency, sharpness, shuffles = curve
    corner = (compute_ns / compute_efficiency) ** sharpness + (memory_ns / bandwidth_efficiency) ** sharpness
    return fixed_ns + corner ** (1 / sharpness) + shuffles * shuffle_ns


class AttentionCurve(NamedTuple):
    fixed_ns: float
    # For each KV head of each decoding request, or each query head of each prompt token.
    head_ns: float
    efficiency: float


class Kernels:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._shared = fitted_curves()["shared"]
        self._curves = fitted_curves()[gpu.key]

    def gemm(self, outputs: float, inputs: float, form: Format) -> tuple[list[int], list[float]]:
        """Batch sizes, and a product's time at each."""
        table = next(name for name in form.curves if name in self._curves["gemm"])
        tokens, fixed_ns, depth_ns, efficiency = np.array(self._curves["gemm"][table]).T
        # Efficiency dips around the ridge, so a borrowed curve is shifted to put its ridge on ours.
        measured = GPUS[self.gpu.key]
        shift = ridge_tokens(measured, weight_format(table, measured)) / ridge_tokens(self.gpu, form)
        efficiency = np.interp(np.log(tokens * shift), np.log(tokens), efficiency)
        roofline_ns = np.maximum(*gemm_roofline_ns(self.gpu, form, tokens, outputs, inputs))
        times_ns = fixed_ns + depth_ns * inputs + roofline_ns / efficiency
        # A batch can always be padded, so it never takes longer than a larger one.
        return tokens.astype(int).tolist(), list(accumulate(times_ns[::-1].tolist(), min))[::-1]

    def attention(self, phase: str, fp8_kv: bool, head_dim: int) -> AttentionCurve:
        """`phase` is decode, whose efficiency is of bandwidth, or prefill, whose is of the 16-bit peak."""
        curves, size = self._curves[phase], 64 if head_dim <= 64 else 128
        names = (f"{'fp8' if fp8_kv else 'none'}/{size}", f"none/{size}", "none/128")
        return AttentionCurve(*next(curves[name] for name in names if name in curves))

    def experts_ns(self, form: Format, load: ExpertLoad, parameters: float, hidden: int) -> float:
        curve = next(self._curves["experts"][name] for name in form.curves if name in self._curves["experts"])
        shuffle_ns = load.rows * hidden * ACTIVATION_BYTES / self.gpu.bandwidth_gb_s
        return float(experts_time_ns(curve, *experts_roofline_ns(self.gpu, form, load, parameters), shuffle_ns))

    def elementwise_ns(self, moved_bytes: float) -> float:
        fixed_ns, efficiency = self._shared["elementwise"]
        return float(fixed_ns + moved_bytes / (self.gpu.bandwidth_gb_s * efficiency))

    def sampling_ns(self, logits: float) -> float:
        fixed_ns, bytes_per_logit = self._shared["sampling"]
        return float(fixed_ns + logits * bytes_per_logit / self.gpu.bandwidth_gb_s)

    def exchange_ns(self, gpus: int, sent_bytes: float) -> float:
        """A collective within a node in which each GPU sends that much.

        It takes the faster of two algorithms: one with little latency, and one with more bandwidth.
        """
        regimes = self._curves["all_reduce"]["2" if gpus <= 2 else "4" if gpus <= 4 else "8"]
        link = self.gpu.interconnect_gb_s
        return float(min(latency_ns + sent_bytes / (link * efficiency) for latency_ns, efficiency in regimes))
