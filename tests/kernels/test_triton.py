"""The Triton kernels: their values on a GPU, or else under the interpreter, and their builds for GPUs."""

import pytest
import torch

from tests.kernels.cases import (
    CASES,
    Case,
    check_against_reference,
    check_blocks_past_32_bit_offsets,
    check_dense,
    process_with,
)

pytest.importorskip("triton")

from tests.kernels.triton_builds import build_launches

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# The interpreter's tl.dot is wrong in bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if HAS_GPU else [])]
SMALLEST_AMPERE_SHARED_BYTES = 99 * 1024
HOPPER_SHARED_BYTES = 227 * 1024
STEPS = [((1, 40), (1, 9)), ((1, 900), (1, 9)), ((40, 40), (1, 9))]
KERNELS = {"attention", "merge", "rotate_and_store", "add_rms_norm", "silu_and_multiply"}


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


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "width"), [(1, 576), (3, 2500)])
def test_dense_operations_match_the_reference(runner, tokens, width, dtype):
    runner.submit(check_dense, "triton", tokens, width, dtype, DEVICE).result()


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize(("head_dim", "window"), [(64, 0), (128, 0), (128, 512), (256, 0)])
def test_every_launch_compiles_without_spills_and_within_shared_memory(compiler, head_dim, window, capability):
    cases = [Case(8, 2, head_dim, 16, lengths, window=window) for lengths in STEPS]

    builds = compiler.submit(build_launches, cases, torch.bfloat16, capability).result()

    assert {build.name.removesuffix("_kernel") for build in builds} == KERNELS
    for build in builds:
        assert (build.name, build.spilled_bytes) == (build.name, 0)
        assert build.shared_bytes <= (SMALLEST_AMPERE_SHARED_BYTES if capability == 80 else HOPPER_SHARED_BYTES)
        assert f".target sm_{capability}" in build.ptx
        assert build.name != "attention_kernel" or "mma" in build.ptx


def test_float32_is_not_rounded_to_tf32(compiler):
    builds = compiler.submit(build_launches, [Case(6, 2, 24, 5, STEPS[0])], torch.float32, 80).result()
    (ptx,) = (build.ptx for build in builds if build.name == "attention_kernel")
    assert "fma.rn.f32" in ptx
    assert ".tf32" not in ptx
