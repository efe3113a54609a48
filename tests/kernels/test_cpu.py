"""The Numba kernel against the reference."""

import platform
import re

import numba
import pytest
import torch

from testbed.errors import InputError
from testbed.kernels import cpu
from testbed.kernels.cpu import attention, simd
from tests.kernels.cases import (
    CASES,
    TOLERANCE,
    Case,
    check_against_reference,
    check_blocks_past_32_bit_offsets,
    cpu_kernel_compilations,
    make_inputs,
    process_with,
)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_reference(case, dtype):
    check_against_reference("cpu", case, dtype)


def test_reaches_blocks_past_32_bit_offsets():
    check_blocks_past_32_bit_offsets("cpu")


def test_matches_reference_on_a_processor_with_no_extensions():
    with process_with(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") as process:
        for case in CASES.values():
            process.submit(check_against_reference, "cpu", case, torch.float16).result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_float_widens_exactly(dtype):
    @numba.njit
    def widen_all(target, source):
        for at in range(0, len(source), 16):
            simd.widen(target, at, source, at, 16)

    every = torch.arange(2**16).to(torch.uint16).view(dtype)
    widened = torch.empty(2**16)
    widen_all(widened.numpy(), every.view(simd.STORAGE_DTYPES[dtype]).numpy())
    torch.testing.assert_close(widened, every.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
def test_the_matrix_product_uses_vector_instructions():
    product = numba.njit(attention._product.py_func)
    tile = torch.zeros(4 * simd.LANES).numpy()
    product(tile.copy(), tile, tile, 4, 4, 4, simd.LANES, False)
    (assembly,) = product.inspect_asm().values()
    assert len(re.findall(r"(?:fmadd\d+|mul)ps", assembly)) >= 8
    assert not re.search(r"(?:fmadd\d+|mul)ss", assembly)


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
        make_inputs(Case(129, 1, 16, 16, ((1, 1),)), torch.float32).attend(cpu)
