"""Reads what is published to go with a model, as adapters and drafting heads are: a few files, each read whole."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from testbed.real.models.config import CheckpointError


def fetch(place: str, names: Sequence[str]) -> Path:
    """The first of these files that a folder or a hub repository has. Raises `CheckpointError`."""
    is_local = Path(place).is_dir()
    for name in names:
        if is_local and (path := Path(place, name)).is_file():
            return path
        if not is_local:
            with suppress(FileNotFoundError):
                return _download(place, name)
    raise CheckpointError(f"it has no {' or '.join(names)}.")


def _download(repo_id: str, name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repo_id, name))
    # Transfers fail with the types of whichever HTTP client the hub library has.
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            raise FileNotFoundError from error
        raise CheckpointError(f"there is no such folder, and the Hugging Face hub did not supply {name}.") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A pickle is read as data alone, and never run. Raises `CheckpointError`."""
    try:
        tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    # Unpickling a damaged file can fail with any type.
    except Exception as error:
        raise CheckpointError(f"{path.name} is corrupt, or holds more than tensors. Download it again.") from error
    if not (isinstance(tensors, dict) and all(isinstance(own, Tensor) for own in tensors.values())):
        raise CheckpointError(f"{path.name} does not hold tensors by name.")
    return {str(name): tensor for name, tensor in tensors.items()}
