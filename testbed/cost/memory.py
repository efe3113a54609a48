"""Where a GPU's memory goes, and how many KV blocks fit in what is left."""

from dataclasses import dataclass

from testbed.config.limits import adapter_slots
from testbed.config.units import GIB
from testbed.cost.adapters import AdapterCost
from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES
from testbed.cost.weights import weight_bytes
from testbed.errors import InputError

_CUDA_CONTEXT_BYTES = 0.35 * GIB
_COMMUNICATION_BYTES = 1.0 * GIB
# vLLM sizes its pool after a trial step that samples for every sequence: float32 logits, and four more copies.
_SAMPLING_BYTES_PER_LOGIT = 20
_GRAPH_BYTES_PER_LAYER = 100_000
# A pool that is sized after warm-up leaves free the larger of these bytes and this share of the peak activations.
_MARGIN_BYTES = 1.0 * GIB
_MARGIN_SHARE = 0.75


@dataclass(frozen=True)
class Memory:
    """Bytes on the fullest GPU of a replica."""

    usable: float
    weights: float
    activations: float
    # With the buffers for talking to other GPUs.
    cuda_context: float
    cuda_graphs: float

    @property
    def kv_cache(self) -> float:
        return max(0, self.usable - self.weights - self.activations - self.cuda_context - self.cuda_graphs)


def plan_memory(deployment: Deployment, budget: int, seqs: int) -> Memory:
    """Raises `InputError` if the weights alone do not fit."""
    model, gpu, settings = deployment.model, deployment.gpu, deployment.settings
    # Values alive at once for each token: the residual stream and its copies, and the widest MLP's insides.
    widths = [3 * mlp.width for mlp in deployment.dense_mlps]
    if experts := model.experts:
        inside = deployment.expert_parameters / model.hidden_size + model.hidden_size
        widths.append(deployment.lockstep * experts.experts_per_token * inside)
    forward = budget * (4 * model.hidden_size + max(widths)) * ACTIVATION_BYTES
    sampling = min(seqs, budget) * model.vocab_size * _SAMPLING_BYTES_PER_LOGIT
    context = _CUDA_CONTEXT_BYTES + _COMMUNICATION_BYTES * (deployment.tp * deployment.pp * deployment.lockstep > 1)
    graphs = len(deployment.graph_sizes(budget, seqs))
    slots_bytes = adapter_slots(settings) * max(AdapterCost.of(deployment).sizes_bytes.values(), default=0)
    stage_layers = [len(stage) for stage in deployment.stages]
    stages = []
    for stage, layers in enumerate(stage_layers):
        activations = max(forward, sampling if stage == deployment.pp - 1 else 0)
        memory = Memory(
            usable=_usable_bytes(deployment, activations),
            weights=weight_bytes(deployment, stage) + slots_bytes * layers / model.num_layers,
            activations=activations,
            cuda_context=context,
            cuda_graphs=graphs * layers * _GRAPH_BYTES_PER_LAYER,
        )
        stages.append(memory)
    heaviest = max(stages, key=lambda memory: memory.weights)
    # Without activations, since a smaller batch would make room for those.
    offered = _usable_bytes(deployment, 0) - context
    if heaviest.weights >= offered:
        raise InputError(
            f"--model {model.name} does not fit: its weights take {heaviest.weights / GIB:.1f} GiB on each GPU, and "
            f"{gpu.name} offers {offered / GIB:.1f} GiB at --gpu-memory-utilization "
            f"{deployment.engine_settings.gpu_memory_utilization:g}. Raise --tensor-parallel-size, or use "
            "--quantization or a larger --gpu."
        )
    return min(zip(stages, stage_layers, strict=True), key=lambda each: each[0].kv_cache / each[1])[0]


def _usable_bytes(deployment: Deployment, peak_activation_bytes: float) -> float:
    total = deployment.gpu.memory_bytes
    settings = deployment.settings
    requested = total * deployment.engine_settings.gpu_memory_utilization
    if deployment.engine_profile.measures_pool(settings):
        return min(requested, total - max(_MARGIN_BYTES, _MARGIN_SHARE * peak_activation_bytes))
    if requested > total - _CUDA_CONTEXT_BYTES and not settings.num_blocks:
        raise InputError(
            f"vLLM {settings.engine_version} does not start this deployment at --gpu-memory-utilization "
            f"{settings.gpu_memory_utilization:g}, which leaves no room for the CUDA context. Lower it."
        )
    return requested
