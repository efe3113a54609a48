"""What LoRA adapters take of a GPU's memory and of a step. No measurement checks these terms."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from testbed.config.adapters import adapter_error, rank_of
from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES
from testbed.cost.kernels import Kernels
from testbed.models.config_reader import parse_json
from testbed.models.families import FAMILIES
from testbed.policy.core.output import SchedulerOutput

_FILE = "adapter_model.safetensors"
_MAX_HEADER_BYTES = 1 << 26
# Attention's two products and the MLP's two each gain a kernel that shrinks and one that expands.
_KERNELS_PER_LAYER = 8
# PEFT's options that make an adapter more than a low-rank update of each projection.
_UNSUPPORTED_KEYS = (
    "use_dora",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
)
# The other initialisations change the base model's weights too.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def unsupported_feature(config: Mapping[str, Any]) -> str | None:
    """Says why an `adapter_config.json` is not that of a plain LoRA adapter, or returns None if it is."""
    if (kind := config.get("peft_type")) != "LORA":
        return f"its peft_type is {kind}, and only LORA is supported."
    for key in filter(config.get, _UNSUPPORTED_KEYS):
        return f"{key} is not supported."
    if config.get("bias") not in (None, "none"):
        return f"bias {config['bias']} is not supported: it replaces biases of the base model."
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        return f"init_lora_weights {start} changes the base model. Have PEFT convert it to plain LoRA."
    return None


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
        kernels_ns = _KERNELS_PER_LAYER * deployment.model.num_layers * Kernels(gpu).elementwise_ns(0)
        return cls(sizes, kernels_ns, 1 / gpu.bandwidth_gb_s, 1 / (1e3 * gpu.bf16_tflops))

    def step_ns(self, plan: SchedulerOutput) -> float:
        """Each adapter in the step is read once, and each token is multiplied by its own."""
        sizes = self.sizes_bytes
        work_bytes = sum(chunk.tokens * sizes[name] for chunk in plan.chunks if (name := chunk.request.adapter))
        read_bytes = sum(map(sizes.__getitem__, plan.adapter_slots))
        return self.kernels_ns + max(read_bytes * self.byte_ns, 2 * work_bytes / ACTIVATION_BYTES * self.flop_ns)


def _parameters(name: str, place: str, deployment: Deployment) -> float:
    model = deployment.model
    if rank := rank_of(place):
        # The query, key and value share one matrix here, and so do the gate and the up projection.
        unfused = (2 + FAMILIES[model.family].gated) * model.hidden_size * model.num_layers
        return rank * (unfused + sum((own.inputs + own.outputs) * own.count for own in deployment.matrices))
    _check_config(name, Path(place, "adapter_config.json"))
    try:
        with Path(place, _FILE).open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        return int(sum(math.prod(own["shape"]) for key, own in header.items() if key != "__metadata__")) / deployment.tp
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise adapter_error(
            name, f"{place} is no folder with a readable {_FILE}. A rank will do, as in {name}=16."
        ) from None


def _check_config(name: str, path: Path) -> None:
    """Refuses an adapter that no engine would load. The weights' header is enough to size one without a config."""
    try:
        problem = unsupported_feature(parse_json(path.read_bytes())) if path.is_file() else None
    except (OSError, ValueError, AttributeError):
        problem = f"{path} is not a readable JSON object."
    if problem:
        raise adapter_error(name, problem)
