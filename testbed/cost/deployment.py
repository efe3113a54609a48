"""A model laid out on GPUs, and what that leaves for the KV cache."""

from dataclasses import dataclass

from testbed.config.limits import GIB
from testbed.config.settings import Settings
from testbed.cost.gpus import Gpu, find_gpu
from testbed.cost.models import DTYPE_BYTES, Model, find_model
from testbed.errors import InputError

_CUDA_CONTEXT_BYTES = GIB // 2


@dataclass(frozen=True)
class Deployment:
    """Sizes are those of one GPU's share."""

    model: Model
    gpu: Gpu
    tp: int
    value_bytes: int

    @classmethod
    def of(cls, settings: Settings) -> "Deployment":
        if settings.dtype == "float32":
            raise InputError("--dtype float32 cannot be priced on a GPU. Use bfloat16 or float16.")
        model, tp = find_model(settings.model), settings.tensor_parallel_size
        sizes = [n for n in range(1, 65) if model.heads % n == 0 and 0 in (model.kv_heads % n, n % model.kv_heads)]
        if tp not in sizes:
            raise InputError(f"--tensor-parallel-size {tp} does not divide the model's heads. These do: {sizes}.")
        return cls(model, find_gpu(settings.gpu), tp, DTYPE_BYTES.get(settings.dtype, 2))

    @property
    def kv_heads(self) -> int:
        return max(1, self.model.kv_heads // self.tp)

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * self.model.layers * self.kv_heads * self.model.head_dim * self.value_bytes

    @property
    def layer_parameters(self) -> float:
        model = self.model
        attention = 2 * model.hidden * model.head_dim * (model.heads // self.tp + self.kv_heads)
        return model.layers * (attention + 3 * model.hidden * model.intermediate / self.tp)

    @property
    def head_parameters(self) -> float:
        return self.model.vocab * self.model.hidden / self.tp

    @property
    def weight_bytes(self) -> float:
        return (self.layer_parameters + self.head_parameters * (2 - self.model.tied_embeddings)) * self.value_bytes

    def blocks_that_fit(self, settings: Settings, budget: int, seqs: int) -> int:
        model = self.model
        usable = self.gpu.memory_bytes * settings.gpu_memory_utilization
        if self.weight_bytes + _CUDA_CONTEXT_BYTES >= usable:
            raise InputError(
                f"--model {model.name} does not fit: its weights take {self.weight_bytes / GIB:.1f} GiB on each "
                f"GPU, and {self.gpu.name} offers {usable / GIB:.1f} GiB. "
                "Raise --tensor-parallel-size, or choose a larger --gpu."
            )
        activations = budget * (4 * model.hidden + 3 * model.intermediate / self.tp) * self.value_bytes
        # Sampling holds several float32 copies of the logits, and their sort order.
        sampling = seqs * model.vocab * 32
        free = usable - self.weight_bytes - _CUDA_CONTEXT_BYTES - activations - sampling
        return max(0, int(free // (self.kv_bytes_per_token * settings.block_size)))
