"""What every part of `make gpu-check` is given: the device, the model, and one engine that the timed parts share."""

import gc
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch

from experiments.gpu.findings import Findings, Machine
from experiments.harness import print_table
from testbed.config.settings import Settings
from testbed.interop.importers.deployments.hardware import gpu_named
from testbed.kernels.backends import select_backend
from testbed.kernels.capturing import CudaCapture
from testbed.kernels.choosing import choices_made
from testbed.real.engine import Engine
from testbed.real.worker.device import Device
from testbed.studies.backends.real import RealBackend
from testbed.studies.runs import perform
from testbed.workload.source import LoadSource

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

    def __init__(self, device_name: str, model: str, profile: Path, findings: Findings) -> None:
        self.device_name = device_name
        self.model = model
        self.profile = profile
        self.findings = findings
        device = Device.named(device_name)
        self.device = device.torch_device
        versions = f"torch {torch.__version__} and Triton {metadata.version('triton')}"
        self.machine = Machine(device.name, gpu_named(device.name) if device.is_gpu else None, versions)
        findings.add_machine(self.machine)
        self.is_rehearsal = self.device.type != "cuda"
        self.shrink = 16 if self.is_rehearsal else 1
        self.ops = select_backend(self.device)
        # A CPU takes seconds to compile its kernels for each type, so a rehearsal keeps to few.
        self.dtype = torch.float32 if self.is_rehearsal else torch.bfloat16
        self.cache_formats = ["fp8_e4m3"] if self.is_rehearsal else ["fp8_e4m3", "fp8_e5m2"]
        self.activations = self.ops.activation_dtype(self.dtype)
        # Keyword arguments for `LLM` or `Settings`.
        self.engine_flags: dict[str, Any] = {"model": model, "device": device_name, "load_format": "dummy"}

    @cached_property
    def settings(self) -> Settings:
        """The settings of the shared engine. It leaves 40% of a GPU's memory to the parts' own tensors and engines."""
        return Settings(
            **self.engine_flags,
            max_num_batched_tokens=8192 // self.shrink,
            max_num_seqs=256 // self.shrink,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.6,
        )

    @cached_property
    def backend(self) -> RealBackend:
        """The model, loaded once for all the timed parts. Its `engine` must be left as it was found."""
        return self.load("The model", self.settings)

    def small_settings(self, quantization: str) -> Settings:
        """Returns settings for a quantised engine that fits beside the shared one, and starts quickly."""
        return Settings(
            **self.engine_flags,
            quantization=quantization,
            max_num_batched_tokens=2048 // self.shrink,
            max_num_seqs=16,
            enable_prefix_caching=False,
            max_model_len=4096 // self.shrink,
            num_blocks=2048 // self.shrink,
            # A CPU takes long to compile its fused layers again for each format.
            enforce_eager=self.is_rehearsal,
        )

    def load(self, label: str, settings: Settings) -> RealBackend:
        """Starts an engine, notes for the report what it picked, and prints the times of its trials."""
        backend = RealBackend(settings)
        choices = choices_made()
        lines = [line for choice in choices for line in (choice.describe(), *choice.notices())]
        self.findings.add_choices(label, list(dict.fromkeys(lines + backend.warnings)))
        trials = [(choice.subject, *timed) for choice in choices for timed in choice.times_s.items()]
        if trials:
            rows = (
                [subject, name, ", ".join(f"{1e3 * each:.3g}" for each in times_s)] for subject, name, times_s in trials
            )
            print_table(["Trial at start-up", "Candidate", "ms for each workload"], rows)
            print()
        return backend

    def pace(self, requests_per_s: float) -> float:
        """Returns the rate at which a load is really sent. A rehearsal's is higher, so that it waits less."""
        return requests_per_s * self.shrink

    def serve(self, requests_per_s: float, **load: Any) -> dict[str, Any]:
        """Runs a load on the shared engine, in this process, and returns its summary."""
        settings = self.settings.replace(**load)
        summary = perform(self.backend, LoadSource(settings), settings, self.pace(requests_per_s)).summary
        if summary["completed"] != settings.num_prompts:
            raise RuntimeError(f"Only {summary['completed']} of {settings.num_prompts} requests were completed.")
        return summary

    def beside_aim(self, aim: str, is_met: bool) -> str:
        """Returns what follows a figure that has an aim. A rehearsal judges nothing."""
        if self.is_rehearsal:
            return ""
        return f" (aim {aim}: {'met' if is_met else 'missed'})"

    def free_memory(self) -> None:
        gc.collect()
        if not self.is_rehearsal:
            torch.cuda.empty_cache()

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

    @torch.inference_mode()
    def seconds(self, work: Callable[[], object], calls: int = 10, in_graph: bool = True) -> float:
        """Returns the median time of one call. A GPU replays the calls from a graph, so that launches take no time."""
        work()
        if self.is_rehearsal:
            calls = 1

        def repeat() -> None:
            for _ in range(calls):
                work()

        if in_graph and not self.is_rehearsal:
            (repeat,) = CudaCapture(self.device)([repeat])
        times_s = []
        for _ in range(1 if self.is_rehearsal else 5):
            self.synchronize()
            began_s = time.perf_counter()
            repeat()
            self.synchronize()
            times_s.append((time.perf_counter() - began_s) / calls)
        return median(times_s)


def with_budget(engine: Engine, tokens: int) -> AbstractContextManager[Any]:
    """Lowers the token budget from the engine's next `reset` on, which saves loading the model again."""
    return mock.patch.object(engine, "config", replace(engine.config, max_num_batched_tokens=tokens))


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
