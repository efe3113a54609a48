"""Compile the Triton kernels for a GPU that need not be there. Run this in a process of its own."""

import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from testbed.kernels import triton as backend
from tests.kernels.cases import dense, make_inputs, store


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
        )
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


def build_launches(cases, dtype, capability):
    """Calls the real launchers, but stops each launch after compiling."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton remembers one target for each device.
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    builds = []

    def compile_only(kernel, grid):
        def launch(*args, **kwargs):
            built = kernel.warmup(*args, grid=grid, **kwargs)
            sizes = {"shared_bytes": built.metadata.shared, "spilled_bytes": spilled_bytes(built.asm["cubin"])}
            builds.append(SimpleNamespace(name=built.name, ptx=built.asm["ptx"], **sizes))

        return launch

    with mock.patch.object(triton.JITFunction, "__getitem__", compile_only):
        for case in cases:
            (inputs := make_inputs(case, dtype)).attend(backend)
        store(backend, inputs, norms=bool(case.window))
        dense(backend, 2, 32 * case.head_dim, dtype, "cpu")
    return builds
