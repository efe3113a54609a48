"""Compile the Triton kernels for a GPU that need not be there. Run this in a process of its own."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from testbed.kernels import triton as backend
from testbed.kernels.interface import Matrix
from testbed.kernels.products import MatrixKind
from testbed.kernels.quantization import WEIGHT_DTYPES
from testbed.kernels.triton.product_candidates import candidates
from tests.kernels.cases import dense, make_inputs, store
from tests.kernels.quantized_cases import quantized_matrix


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
        )
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


@contextmanager
def only_compiling(capability):
    """Stops each launch after compiling. Gives the list that the builds go to."""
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
        yield builds


def build_launches(cases, dtype, capability):
    with only_compiling(capability) as builds:
        for case in cases:
            (inputs := make_inputs(case, dtype)).attend(backend)
        store(backend, inputs, norms=bool(case.window))
        dense(backend, 2, 32 * case.head_dim, dtype, "cpu")
    return builds


def build_quantized_launches(products, cases, capability):
    """In bfloat16. Each product is a format, a group size and rows, and each case comes with its cache's type."""
    with only_compiling(capability) as builds:
        for name, group, rows in products:
            matrix, _ = quantized_matrix(backend, name, 64, 4096, group, torch.bfloat16)
            backend.linear(torch.empty(rows, 4096, dtype=torch.bfloat16), matrix)
        for case, kv_dtype in cases:
            (inputs := make_inputs(case, torch.bfloat16)).attend(backend, kv_dtype)
            store(backend, inputs, False, torch.empty(2, *inputs.cache_shape, dtype=kv_dtype))
    return builds


def build_grouped_launches(capability):
    """In bfloat16, at Qwen3-30B-A3B's sizes, with few rows to an expert and with many."""
    with only_compiling(capability) as builds:
        for rows in (8, 4096):
            matrices = Matrix(torch.empty(1, dtype=torch.bfloat16).expand(128, 1536, 2048), None, 1536)
            backend.grouped_linear(torch.empty(rows, 2048, dtype=torch.bfloat16), matrices, torch.zeros(129).int())
    return builds


def build_candidates(products, capability):
    """In bfloat16. Each product is a format, a number of experts, a range of rows and a candidate's name.

    Each is launched at both ends of its range.
    """
    size = 4096
    with only_compiling(capability) as builds:
        for name, experts, range_index, candidate in products:
            stack = (experts,) if experts else ()
            is_int4 = name == "w4a16"
            codes = torch.empty(*stack, size, size // 8 if is_int4 else size, dtype=WEIGHT_DTYPES[name])
            matrix = Matrix(codes, None, size, torch.empty(*stack, 32 if is_int4 else 1, size, dtype=torch.bfloat16))
            rows, offered = list(candidates(MatrixKind.of(matrix, size), divmod(capability, 10)).items())[range_index]
            starts = [torch.zeros(experts + 1).int()] if experts else []
            for count in (rows.first, rows.last or rows.typical):
                offered[candidate].run(torch.empty(count, size, dtype=torch.bfloat16), matrix, *starts)
    return builds
