"""The device that the engine runs on, and how much of its memory the KV pool gets."""

import errno
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from testbed.config.engines.registry import engine_profile
from testbed.config.settings import Settings
from testbed.config.units import GIB
from testbed.errors import InputError

# The host's memory is not ours alone, and a prefix cache fills whatever it is given. This is vLLM's size too.
_CPU_POOL_BYTES = 4 * GIB


@dataclass(frozen=True)
class Device:
    """A CPU or one GPU, with its name and the size of its memory."""

    torch_device: torch.device
    name: str
    memory_bytes: int

    @classmethod
    def named(cls, name: str, select: bool = True) -> "Device":
        """Returns the device for a value of `--device`. Raises `InputError` if this machine has none such.

        `select` makes a GPU the current one.
        """
        if name == "auto":
            name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu":
            memory_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            return cls(torch.device("cpu"), _cpu_name(), memory_bytes)
        match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
        if not match:
            raise InputError(f"--device {name}: it must be auto, cpu, cuda or cuda:N.")
        index = int(match[1] or 0)
        if index >= torch.cuda.device_count():
            raise InputError(f"--device {name}: torch sees {torch.cuda.device_count()} GPUs here. Try --device cpu.")
        # Triton launches on the current device.
        if select:
            torch.cuda.set_device(index)
        properties = torch.cuda.get_device_properties(index)
        return cls(torch.device("cuda", index), properties.name, properties.total_memory)

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    def default_limits(self, settings: Settings) -> tuple[int, int]:
        """Returns `--engine`'s default token budget and number of sequences on this device."""
        gpu_memory_bytes = self.memory_bytes if self.is_gpu else 0
        return engine_profile(settings).batch_limits(self.name, gpu_memory_bytes)

    def describe(self) -> dict[str, Any]:
        """Returns the hardware as a run's summary records it."""
        hardware = {
            "device": self.name,
            "count": 1,
            "type": self.torch_device.type,
            "threads": torch.get_num_threads(),
        }
        if self.is_gpu:
            hardware["gpu_memory_bytes"] = self.memory_bytes
        return hardware

    @contextmanager
    def reporting_oom(self, hint: str) -> Iterator[None]:
        """Turns running out of memory into an `InputError` that gives the `hint`."""
        try:
            yield
        except (torch.OutOfMemoryError, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOMEM:
                raise
            raise InputError(f"The {self.name} is out of memory: {hint}.") from error

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """Runs `work`, and returns the most that a GPU's allocator took from the driver beyond what it had."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        before_bytes = torch.cuda.memory_reserved(self.torch_device)
        work()
        return torch.cuda.max_memory_reserved(self.torch_device) - before_bytes

    def pool_bytes(self, utilization: float, activation_bytes: int) -> int:
        """Returns how much the KV pool may take. The weights must already be loaded."""
        if not self.is_gpu:
            return int(utilization * min(_CPU_POOL_BYTES, self.memory_bytes / 2))
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.torch_device)
        off_limits_bytes = (1 - utilization) * total_bytes
        return max(0, int(free_bytes - off_limits_bytes) - activation_bytes)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        match = re.search(r"model name\s*: (.+)", info.read_text())
        if match:
            return f"{match[1]} CPU"
    return f"{platform.machine()} CPU"
