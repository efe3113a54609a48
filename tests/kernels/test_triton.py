"""The Triton kernels: their values on a GPU, or else under the interpreter, and their builds for GPUs."""

import pytest
import torch

from tests.kernels.cases import (
    CASES,
    Case,
    check_against_reference,
    check_blocks_past_32_bit_offsets,
    process_with,
)

pytest.importorskip("triton")

from tests.kernels.triton_builds import build_launches

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# The interpreter's tl.dot is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if HAS_GPU else [])]
SMALLEST_AMPERE_SHARED_BYTES = 99 * 1024
STEPS = {"decode": ((1, 40), (1, 9)), "prefill": ((40, 40), (1, 9))}


@pytest.fixture(scope="module")
def runner():
    with process_with(TRITON_INTERPRET="0" if HAS_GPU else "1") as process:
        yield process


@pytest.fixture(scope="module")
def compiler():
    with process_with(TRITON_INTERPRET="0") as process:
        yield process


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference(runner, case, dtype):
    runner.submit(check_against_reference, "triton", case, dtype, DEVICE).result()


def test_reaches_blocks_past_32_bit_offsets(runner):
    runner.submit(check_blocks_past_32_bit_offsets, "triton", DEVICE).result()


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_compiles_for_tensor_cores_within_shared_memory(compiler, head_dim, step, capability):
    case = Case(8, 2, head_dim, 16, STEPS[step])

    builds = compiler.submit(build_launches, case, torch.bfloat16, capability).result()

    assert set(builds) == {"write_kv_kernel", "attention_kernel"}
    for shared_bytes, ptx in builds.values():
        assert shared_bytes <= SMALLEST_AMPERE_SHARED_BYTES
        assert f".target sm_{capability}" in ptx
    assert "mma" in builds["attention_kernel"][1]


def test_float32_is_not_rounded_to_tf32(compiler):
    case = Case(6, 2, 24, 5, STEPS["decode"])
    _, ptx = compiler.submit(build_launches, case, torch.float32, 80).result()["attention_kernel"]
    assert "fma.rn.f32" in ptx
    assert ".tf32" not in ptx
