"""The weights of Medusa's or EAGLE's heads, in the files that they are published in."""

from torch import Tensor

from testbed.kernels.interface import Matrix
from testbed.real.models.config import CheckpointError, read_json
from testbed.real.models.decoder import Model
from testbed.real.models.side_files import fetch, read_tensors
from testbed.real.models.weights import random_source

_FILES = ("model.safetensors", "medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")
_PREFIXES = ("model.", "medusa_heads.", "medusa_head.")


class HeadCheckpoint:
    """The config and tensors of some heads, for one target model. Everything here raises `CheckpointError`."""

    def __init__(self, name: str, model: Model, seed: int | None) -> None:
        """Reads the files. With a `seed` the weights are random, and only config.json is read."""
        self._model = model
        self.is_random = seed is not None
        self.config = read_json(fetch(name, ["config.json"]))
        if self.config.get("quantization_config") or self.config.get("compression_config"):
            raise CheckpointError("quantised heads (quantization_config) are not supported.")
        self._random = random_source(model.device, model.dtype, seed or 0)
        self._tensors: dict[str, Tensor] = {}
        if not self.is_random:
            self._tensors = {_strip_prefix(key): tensor for key, tensor in read_tensors(fetch(name, _FILES)).items()}

    def has(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.is_random:
            return self._random(name, shape)
        if not self.has(name):
            raise CheckpointError(f"the weights lack {name}. Check the method.")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(f"{name} has shape {list(tensor.shape)}, but --model calls for {list(shape)}.")
        return tensor

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Returns a linear layer on the model's device, with its bias if it has one."""
        ops = self._model.ops
        device = self._model.device
        dtype = self._model.dtype
        weight = self.read(f"{name}.weight", (outputs, inputs)).to(device, dtype).contiguous()
        bias = None
        if self.has(f"{name}.bias"):
            bias = self.read(f"{name}.bias", (outputs,)).to(device, ops.activation_dtype(dtype))
        return Matrix(ops.pack(weight), bias, outputs)


def _strip_prefix(key: str) -> str:
    for prefix in _PREFIXES:
        if key.startswith(prefix):
            return key.removeprefix(prefix)
    return key
