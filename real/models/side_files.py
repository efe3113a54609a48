"""Reads the files of LoRA adapters and drafting heads, which are few and small enough to read whole."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import Tensor

from testbed.real.models.config import CheckpointError


def fetch(source: str, names: Sequence[str]) -> Path:
    """Returns the first of these files that a folder or a hub repository has. Raises `CheckpointError`."""
    is_local = Path(source).is_dir()
    for name in names:
        if not is_local:
            with suppress(FileNotFoundError):
                return _download(source, name)
        elif Path(source, name).is_file():
            return Path(source, name)
    raise CheckpointError(f"it has no {' or '.join(names)}.")


def _download(repo_id: str, name: str) -> Path:
    """Downloads one file. Raises `FileNotFoundError` if the repository is there and lacks it."""
    try:
        return Path(huggingface_hub.hf_hub_download(repo_id, name))
    # Transfers fail with the types of whichever HTTP client the hub library has.
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            raise FileNotFoundError from error
        raise CheckpointError(f"there is no such folder, and the Hugging Face hub did not supply {name}.") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors or pickle file. A pickle is read as data alone, and never run.

    Raises `CheckpointError`.
    """
    try:
        tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    # Unpickling a damaged file can fail with any type.
    except Exception as error:
        raise CheckpointError(f"{path.name} is corrupt, or holds more than tensors. Download it again.") from error
    if not (isinstance(tensors, dict) and all(isinstance(value, Tensor) for value in tensors.values())):
        raise CheckpointError(f"{path.name} does not hold tensors by name.")
    return {str(name): tensor for name, tensor in tensors.items()}
