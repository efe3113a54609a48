"""Measures the two limits of this CPU on all its cores: how fast it reads memory, and how fast it multiplies.

Neither loop does anything else, so no engine can beat them. Matrix units (AMX) are not measured.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from numba import njit, prange

from testbed.kernels.cpu import pairing, simd
from testbed.kernels.cpu.emit import FEATURES, LANES
from testbed.real.models.weights import large_tensor

# Processors differ in how many places a core must read from at once to be fastest, and in whether prefetching helps.
_STREAMS = (1, 2, 4, 8)
_PREFETCH_DISTANCES = (0, 256, 1024)
_TURNS = 5_000_000
_SUMS = 6
_REPEATS = 5


@njit(parallel=True)
def _read(out: np.ndarray, memory: np.ndarray, streams: int, prefetch_distance: int) -> None:
    length = len(memory) // (len(out) * streams * 2 * LANES) * 2 * LANES
    for thread in prange(len(out)):
        even = odd = simd.splat(0.0)
        for offset in range(0, length, 2 * LANES):
            for stream in range(streams):
                index = (np.intp(thread) * streams + stream) * length + offset
                if prefetch_distance:
                    simd.prefetch(memory, index + prefetch_distance)
                    simd.prefetch(memory, index + prefetch_distance + LANES)
                even = simd.maximum(even, simd.load(memory, index))
                odd = simd.maximum(odd, simd.load(memory, index + LANES))
        simd.store(out[thread], 0, simd.add(even, odd))


@njit
def _multiply_in_registers(sums: np.ndarray, bfloat16: np.ndarray) -> None:
    """Adds products to _SUMS vectors, with the instruction that this processor has for the type of `bfloat16`."""
    factor = simd.load(sums, 0)
    sum0 = simd.load(sums, 0)
    sum1 = simd.load(sums, LANES)
    sum2 = simd.load(sums, 2 * LANES)
    sum3 = simd.load(sums, 3 * LANES)
    sum4 = simd.load(sums, 4 * LANES)
    sum5 = simd.load(sums, 5 * LANES)
    for _ in range(_TURNS):
        sum0 = pairing.multiply_add(factor, factor, sum0, bfloat16)
        sum1 = pairing.multiply_add(factor, factor, sum1, bfloat16)
        sum2 = pairing.multiply_add(factor, factor, sum2, bfloat16)
        sum3 = pairing.multiply_add(factor, factor, sum3, bfloat16)
        sum4 = pairing.multiply_add(factor, factor, sum4, bfloat16)
        sum5 = pairing.multiply_add(factor, factor, sum5, bfloat16)
    for index, total in enumerate((sum0, sum1, sum2, sum3, sum4, sum5)):
        simd.store(sums, index * LANES, total)


@njit(parallel=True)
def _multiply(sums: np.ndarray, bfloat16: np.ndarray) -> None:
    for thread in prange(len(sums)):
        _multiply_in_registers(sums[thread], bfloat16)


def _median_s(work: Callable[[], None]) -> float:
    times_s = []
    for _ in range(_REPEATS):
        began_s = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - began_s)
    return median(times_s)


def read_bytes_per_s(size_bytes: int, threads: int) -> float:
    """Returns the speed of reading so many bytes again and again, in the way that is fastest here."""
    memory = large_tensor((size_bytes // 4,), torch.float32, torch.device("cpu")).fill_(1).numpy()
    out = np.empty((threads, LANES), np.float32)
    ways = [partial(_read, out, memory, streams, distance) for streams in _STREAMS for distance in _PREFETCH_DISTANCES]
    # The winner is timed afresh, since the least of many noisy times is too low.
    return size_bytes / _median_s(min(ways, key=_median_s))


def flops_per_s(threads: int) -> float:
    """Returns the speed of multiplying in registers: bfloat16 if the processor has AVX-512 BF16, and else float32."""
    sums = np.ones((threads, _SUMS * LANES), np.float32)
    products_per_lane = 2 if "+avx512bf16" in FEATURES else 1
    flops = 2 * products_per_lane * sums.size * _TURNS
    return flops / _median_s(partial(_multiply, sums, np.empty(0, np.uint16)))
