"""Keeps the verdicts of start-up trials on disk, so that only the first start on a kind of GPU pays for them."""

import hashlib
import json
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch

Verdict = TypeVar("Verdict")

_LIBRARIES = (
    "triton",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "flash-attn",
    "flash-attn-3",
    "flashinfer-python",
    "flashinfer-jit-cache",
    "vllm",
)


class VerdictFile:
    """The file of one trial on one kind of device. A file that is damaged or cannot be written only costs a trial."""

    def __init__(self, device: torch.device, trial: object) -> None:
        key = repr((_describe_device(device), _describe_software(), trial))
        self._path = _cache_root() / "choices" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

    def read(self, verdict_class: Callable[..., Verdict]) -> Verdict | None:
        try:
            return verdict_class(**json.loads(self._path.read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, verdict: Any) -> None:
        """Stores a dataclass. The file appears whole, since other ranks may be reading it."""
        unfinished = self._path.with_suffix(f".{os.getpid()}.tmp")
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(json.dumps(asdict(verdict), indent=1))
            unfinished.replace(self._path)


def _cache_root() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TESTBED_CACHE_ROOT") or Path(user_cache, "testbed"))


def _describe_device(device: torch.device) -> tuple[object, ...]:
    if device.type != "cuda":
        return device.type, platform.machine(), torch.get_num_threads()
    properties = torch.cuda.get_device_properties(device)
    return properties.name, properties.multi_processor_count, torch.version.cuda


@cache
def _describe_software() -> tuple[str, ...]:
    """Returns the libraries' versions, and a digest of the kernels' source."""
    versions = [str(torch.__version__)]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return *versions, hashlib.sha256(source).hexdigest()
