"""Compile the Triton kernels for a GPU that need not be there. Run this in a process of its own."""

from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from testbed.kernels import triton as backend
from tests.kernels.cases import make_inputs


def build_launches(case, dtype, capability):
    """Call the real launchers, but stop each launch after compiling. Gives {name: (shared bytes, PTX)}."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton remembers one target for each device.
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    builds = {}

    def compile_only(kernel, grid):
        def launch(*args, **kwargs):
            built = kernel.warmup(*args, grid=grid, **kwargs)
            builds[built.name] = built.metadata.shared, built.asm["ptx"]

        return launch

    with mock.patch.object(triton.JITFunction, "__getitem__", compile_only):
        make_inputs(case, dtype).attend(backend)
    return builds
