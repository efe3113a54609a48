"""What LoRA adapters take of a GPU's memory and of a step. No measurement checks these terms."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from testbed.config.adapters import rank_of, refusal
from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES
from testbed.cost.kernels import Kernels
from testbed.policy.plan import Plan

_FILE = "adapter_model.safetensors"
_MOST_HEADER_BYTES = 1 << 26
# Attention's two products and the MLP's two each gain a kernel that shrinks and one that expands.
_KERNELS_PER_LAYER = 8


@dataclass(frozen=True)
class AdapterCost:
    """Of one GPU's share of all layers."""

    sizes_bytes: dict[str, float]
    kernels_ns: float
    byte_ns: float
    flop_ns: float

    @classmethod
    def of(cls, deployment: Deployment) -> Self:
        """Raises `InputError`."""
        gpu, modules = deployment.gpu, deployment.settings.lora_modules or {}
        sizes = {name: ACTIVATION_BYTES * _parameters(name, place, deployment) for name, place in modules.items()}
        if deployment.settings.step_time:
            return cls(sizes, 0.0, 0.0, 0.0)
        kernels_ns = _KERNELS_PER_LAYER * deployment.model.layers * Kernels(gpu).elementwise_ns(0)
        return cls(sizes, kernels_ns, 1 / gpu.bandwidth_gb_s, 1 / (1e3 * gpu.bf16_tflops))

    def step_ns(self, plan: Plan) -> float:
        """Each adapter in the step is read once, and each token is multiplied by its own."""
        sizes = self.sizes_bytes
        work_bytes = sum(chunk.tokens * sizes[name] for chunk in plan.chunks if (name := chunk.request.adapter))
        read_bytes = sum(map(sizes.__getitem__, plan.adapter_slots))
        return self.kernels_ns + max(read_bytes * self.byte_ns, 2 * work_bytes / ACTIVATION_BYTES * self.flop_ns)


def _parameters(name: str, place: str, deployment: Deployment) -> float:
    model = deployment.model
    if rank := rank_of(place):
        # The query, key and value share one matrix here, and so do the gate and the up projection.
        unfused = (2 + model.gated) * model.hidden * model.layers
        return rank * (unfused + sum((own.inputs + own.outputs) * own.count for own in deployment.matrices))
    try:
        with Path(place, _FILE).open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)))
        return int(sum(math.prod(own["shape"]) for key, own in header.items() if key != "__metadata__")) / deployment.tp
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise refusal(name, f"{place} is no folder with a readable {_FILE}. A rank will do, as in {name}=16.") from None
