"""What every part of `make gpu-check` is given: the device, the model, and one engine that the timed parts share."""

import time
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from experiments.harness import print_table
from testbed.config.settings import Settings
from testbed.kernels.backends import select_backend
from testbed.real.worker.device import Device
from testbed.studies.backends.real import RealBackend

# Llama-3.1-8B's sizes, for the parts that time a kernel by itself.
HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
HIDDEN = 4096
BLOCK = 16


class WrongResultError(Exception):
    """Fails a part whose table already shows what was wrong."""


class Target:
    """The device and the model under test. On a CPU it is a rehearsal, whose sizes are divided by `shrink`."""

    def __init__(self, device_name: str, model: str, profile: Path) -> None:
        self.device_name = device_name
        self.model = model
        self.profile = profile
        self.device = Device.named(device_name).torch_device
        self.is_rehearsal = self.device.type != "cuda"
        self.shrink = 16 if self.is_rehearsal else 1
        self.ops = select_backend(self.device)
        self.activations = self.ops.activation_dtype(torch.bfloat16)
        # Keyword arguments for `LLM` or `Settings`.
        self.engine_flags: dict[str, Any] = {"model": model, "device": device_name, "load_format": "dummy"}

    @cached_property
    def settings(self) -> Settings:
        """The settings of the shared engine. It leaves 40% of a GPU's memory to the parts' own tensors and engines."""
        return Settings(
            **self.engine_flags,
            max_num_batched_tokens=8192 // self.shrink,
            max_num_seqs=256,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.6,
        )

    @cached_property
    def backend(self) -> RealBackend:
        """The model, loaded once for all the timed parts. Its `engine` must be left as it was found."""
        return RealBackend(self.settings)

    @cached_property
    def copy_bytes_per_s(self) -> float:
        """The bytes that a copy reads and writes a second. In a graph, `copy_` may be slower than a kernel."""
        source, target = self.random(2, (1 << 29) // self.shrink**2)
        copies = partial(target.copy_, source), partial(torch.neg, source, out=target)
        return 2 * source.nbytes / min(map(self.seconds, copies))

    @cached_property
    def product_flops_per_s(self) -> float:
        """The rate of a large matrix product on random data."""
        size = 8192 // self.shrink
        left, right = self.random(2, size, size)
        return 2 * size**3 / self.seconds(partial(torch.nn.functional.linear, left, right))

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype or self.activations, device=self.device)

    def synchronize(self) -> None:
        getattr(torch, self.device.type).synchronize()

    def seconds(self, work: Callable[[], object], calls: int = 10, in_graph: bool = True) -> float:
        """Returns the median time of one call. A GPU replays the calls from a graph, so that launches take no time."""
        work()
        if self.is_rehearsal:
            calls = 1

        def repeat() -> None:
            for _ in range(calls):
                work()

        if in_graph and not self.is_rehearsal:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                repeat()
            repeat = graph.replay
        times_s = []
        for _ in range(1 if self.is_rehearsal else 5):
            self.synchronize()
            began_s = time.perf_counter()
            repeat()
            self.synchronize()
            times_s.append((time.perf_counter() - began_s) / calls)
        return median(times_s)


def print_agreement(heading: str, checks: Mapping[str, Callable[[], bool | str]]) -> None:
    """Prints a row for each check, and raises `WrongResultError` if any returned False or raised.

    A check that cannot run here returns the reason.
    """
    rows = print_table([heading, "Agrees"], ([name, _agreement(check)] for name, check in checks.items()))
    if any(agrees == "no" or agrees.startswith("no:") for _, agrees in rows):
        raise WrongResultError


def _agreement(check: Callable[[], bool | str]) -> str:
    try:
        result = check()
    # One that fails must not hide the others.
    except Exception as error:
        return f"no: {error!r:.300}"
    if isinstance(result, str):
        return f"not run: {result}"
    return "yes" if result else "no"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "missed"
