"""Reads tensors from safetensors files, single or sharded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from testbed.real.models.config import CheckpointError, ModelConfig, read_json
from testbed.real.models.stored_names import stored_name

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CODE_DTYPES = {"I8": torch.int8, "I32": torch.int32, "F8_E4M3": torch.float8_e4m3fn}


class Checkpoint:
    """A folder's tensors by name. Opening it checks each file's header and length, and reads no weights.

    Everything here raises CheckpointError.
    """

    def __init__(self, folder: Path) -> None:
        self._path_of: dict[str, Path] = {}
        for path in weight_files(folder):
            with _open(path) as file:
                self._path_of |= dict.fromkeys(file.keys(), path)

    def __contains__(self, name: object) -> bool:
        return name in self._path_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._path_of)

    def refuse_unused_tensors(self, config: ModelConfig) -> None:
        """Refuses biases and norms that the config does not call for, since the model would run without them."""
        unused = []
        for attention, layers in config.attention_groups.items():
            unused += [f"model.layers.{layers[0]}.{attention.module}.{name}" for name in attention.unused_tensors()]
        if not config.mlp_bias:
            unused += [f"model.layers.0.mlp.{name}_proj.bias" for name in ("gate", "up", "down")]
        for llama_name in (*unused, "lm_head.bias"):
            name = stored_name(config, self, llama_name)
            # Some quantisers write biases of zeros, which change nothing.
            if name in self and self._load(name).any():
                raise CheckpointError(f"the weights hold {name}, which its architecture and config.json do not use.")

    def dtype_of(self, name: str) -> torch.dtype:
        """Returns the type of a tensor, which must hold plain floats."""
        stored = self._stored_dtype(name)
        if stored not in _FLOAT_DTYPES:
            raise CheckpointError(f"{name} is stored as {stored}, but config.json calls for plain floats.")
        return _FLOAT_DTYPES[stored]

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._load(name).shape)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor, which must hold plain floats and have this shape."""
        self.dtype_of(name)
        return self._load_with_shape(name, shape)

    def read_codes(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns quantised weights, which must have this shape and type."""
        stored = self._stored_dtype(name)
        if _CODE_DTYPES.get(stored) != dtype:
            raise CheckpointError(f"{name} is stored as {stored}, but config.json calls for {dtype}.")
        return self._load_with_shape(name, shape)

    def _stored_dtype(self, name: str) -> str:
        if name not in self:
            raise CheckpointError(f"the weights lack {name}, which config.json calls for.")
        with _open(self._path_of[name]) as file:
            return str(file.get_slice(name).get_dtype())

    def _load(self, name: str) -> Tensor:
        # A file's pages count against the process while it is mapped, so hold one tensor's at a time.
        with _open(self._path_of[name]) as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def _load_with_shape(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._load(name)
        if tensor.shape != shape:
            raise CheckpointError(f"{name} has shape {list(tensor.shape)}, but config.json gives {list(shape)}.")
        return tensor


def weight_files(folder: Path) -> list[Path]:
    """Returns a checkpoint's safetensors files. Raises CheckpointError."""
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    if not (folder / _INDEX_FILE).exists():
        raise CheckpointError(
            f"there is no {_SINGLE_FILE} or {_INDEX_FILE}. The real engine needs weights in safetensors form."
        )
    weight_map = read_json(folder / _INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{_INDEX_FILE} has no weight_map. Download it again.")
    return sorted({folder / str(name) for name in weight_map.values()})


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path.name} is missing or corrupt ({error}). Download it again.") from error
