"""Chooses a back end of kernels, and imports only that one."""

import importlib.util
import os

import torch

from testbed.errors import InputError, choices_hint
from testbed.kernels.attention.registry import ATTENTION_LIBRARIES
from testbed.kernels.interface import KernelBackend

BACKEND_NAMES = ("reference", "triton", "cpu", *ATTENTION_LIBRARIES)
_DEFAULT_BY_DEVICE = {"cuda": "triton", "cpu": "cpu"}


def select_backend(device: torch.device, name: str | None = None) -> KernelBackend:
    """Returns the back end called `name`, or the fastest for `device`. Raises `InputError` if it cannot run there."""
    if name is None:
        name = _DEFAULT_BY_DEVICE.get(device.type, "reference")

    if name in ATTENTION_LIBRARIES:
        if device.type != "cuda":
            raise InputError(f"--attention-backend {name} needs a CUDA device, not {device}. Leave the flag out.")
        # A library has only attention. The other kernels are ours.
        name = "triton"

    if name == "reference":
        from testbed.kernels import reference

        return reference

    if name == "cpu":
        if device.type != "cpu":
            raise InputError(f"--attention-backend cpu cannot run on {device}. Leave the flag out.")
        _require_package("numba", name)
        from testbed.kernels import cpu

        return cpu

    if name == "triton":
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if device.type != "cuda" and not interpreted:
            raise InputError(
                f"--attention-backend triton needs a CUDA device, not {device}. Leave the flag out, "
                "or set TRITON_INTERPRET=1 to step through the kernels slowly on the CPU."
            )
        _require_package("triton", name)
        from testbed.kernels import triton

        return triton

    raise InputError(f"--attention-backend {name} is unknown. {choices_hint(name, BACKEND_NAMES)}")


def _require_package(package: str, backend: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(
            f"The {backend} attention back end needs the package {package}. "
            "Install it, or pass --attention-backend reference."
        )
