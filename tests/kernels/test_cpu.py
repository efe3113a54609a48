"""The Numba kernels against the reference."""

import platform
import re

import numba
import pytest
import torch

from testbed.errors import InputError
from testbed.kernels import cpu
from testbed.kernels.cpu import emit, matrices, simd
from testbed.kernels.cpu.compiling import as_array
from testbed.kernels.interface import Matrix
from tests.kernels.cases import (
    CASES,
    TOLERANCE,
    Case,
    check_against_reference,
    check_blocks_past_32_bit_offsets,
    check_dense,
    check_products,
    cpu_kernel_compilations,
    make_inputs,
    panel_assembly,
    process_with,
    random,
)
from tests.kernels.quantized_cases import GROUPED_SHAPES, check_quantized_products

# Rows, outputs and inputs: every size of tile, part of a panel, and several blocks of rows.
SHAPES = [
    *((rows, 70, 6) for rows in range(1, 14)),
    (1, 1, 2),
    *((rows, 64 * panels - 3, 8) for rows in (1, 2) for panels in range(2, 7)),
    (33, 256, 576),
    (130, 40, 4096),
]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference(case, dtype):
    check_against_reference("cpu", case, dtype)


def test_reaches_blocks_past_32_bit_offsets():
    check_blocks_past_32_bit_offsets("cpu")


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_dense_operations_match_the_reference_and_products_are_exact(dtype):
    for tokens, width in ((1, 576), (7, 50)):
        check_dense("cpu", tokens, width, dtype)
    check_products(dtype, SHAPES)


def test_a_row_of_a_product_does_not_depend_on_the_batch():
    x, matrix = random(40, 64), Matrix(cpu.pack(random(70, 64, dtype=torch.bfloat16)), None, 70)
    assert torch.equal(cpu.linear(x, matrix), torch.cat([cpu.linear(row[None], matrix) for row in x]))


def test_weights_are_unpacked_for_a_processor_with_matrix_units(monkeypatch):
    x, weight, bias = random(9, 64), random(70, 64, dtype=torch.bfloat16), random(70)
    monkeypatch.setattr(matrices, "_ROWS_WORTH_UNPACKING", 9)
    expected = (x.bfloat16() @ weight.T).float() + bias
    torch.testing.assert_close(cpu.linear(x, Matrix(cpu.pack(weight), bias, 70)), expected, atol=0.07, rtol=0)


@pytest.mark.parametrize(
    ("name", "features", "dtype"),
    [("generic", "", torch.float16), ("generic", "+avx,+avx2,+fma,+f16c", torch.bfloat16)],
    ids=["plain", "avx2"],
)
def test_matches_reference_on_a_processor_without_avx_512(name, features, dtype):
    if features and "+avx2" not in emit.FEATURES:
        pytest.skip("needs AVX2")
    with process_with(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) as process:
        for case in CASES.values():
            process.submit(check_against_reference, "cpu", case, dtype).result()
        process.submit(check_dense, "cpu", 7, 50, dtype).result()
        process.submit(check_products, dtype, SHAPES).result()
        if features:
            process.submit(check_quantized_products, "cpu", "w4a16", dtype, GROUPED_SHAPES).result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_widens_exactly_and_rounding_is_torchs(dtype):
    @numba.njit
    def widen_all(target, source):
        for at in range(0, len(source), 16):
            simd.widen(target, at, source, at, 16)

    every = torch.arange(2**16).to(torch.uint16).view(dtype)
    widened = torch.empty(2**16)
    widen_all(widened.numpy(), as_array(every))
    torch.testing.assert_close(widened, every.float(), atol=0, rtol=0, equal_nan=True)

    ties = (widened[:-1] + widened[1:]) / 2
    wide = torch.cat([widened, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), widened * 2])
    narrow = torch.empty_like(wide, dtype=dtype)
    numba.njit(simd.narrow_all.py_func)(as_array(narrow), 0, wide.numpy(), 0, len(wide))
    torch.testing.assert_close(narrow, wide.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
def test_the_paired_product_compiles_with_its_sums_in_registers():
    features = "+avx512f,+avx512bw,+avx512vl,+avx512bf16,+avx2,+fma"
    with process_with(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features) as process:
        loop = max(process.submit(panel_assembly).result().split("\n.LBB"), key=lambda block: block.count("vdpbf16ps"))
    assert loop.count("vdpbf16ps") == 24
    assert not re.search(r"zmm.*rsp|rsp.*zmm", loop)


def test_follows_torchs_thread_count_and_gives_the_same_bits_on_any():
    inputs = make_inputs(CASES["mixed"], torch.float32)
    threaded, num_threads = inputs.attend(cpu), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert torch.equal(inputs.attend(cpu), threaded)
        assert numba.get_num_threads() == 1
    finally:
        torch.set_num_threads(num_threads)


def test_a_second_process_loads_the_compiled_kernel_and_keeps_torchs_thread_count():
    check_against_reference("cpu", CASES["mixed"], torch.float32)
    with process_with() as process:
        process.submit(torch.set_num_threads, 1).result()
        process.submit(check_against_reference, "cpu", CASES["mixed"], torch.float32).result()
        assert process.submit(cpu_kernel_compilations).result() == 0
        assert process.submit(torch.get_num_threads).result() == 1


def test_a_group_that_would_overrun_the_scratch_is_refused():
    with pytest.raises(InputError, match="--attention-backend reference"):
        make_inputs(Case(193, 1, 16, 16, ((1, 1),)), torch.float32).attend(cpu)
