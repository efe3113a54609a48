"""Makes Numba's parallel loops run on torch's threads.

Two pools that each spin while they wait would take the cores from one another at every layer. Where torch
uses OpenMP, Numba's OpenMP layer binds to the runtime that torch has loaded, so there is only one pool.
"""

from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic

from testbed.kernels.cpu.emit import Intrinsic, lower


def _start_numba() -> None:
    """Starts Numba's threading layer, and leaves torch with the threads that it had."""
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    torch_threads = torch.get_num_threads()
    numba.get_num_threads()  # Starts the layer, which overwrites the shared runtime's thread count.
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)


def match_torch_threads() -> int:
    """Gives the calling thread's parallel loops as many threads as torch has, and returns that number."""
    num_threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(num_threads)
    return num_threads


@intrinsic
def next_job(_: Any, counter: Any) -> Intrinsic:
    """Takes the next number from a shared counter. A core that is busy, or slower, then takes fewer jobs."""
    return lower(types.intp(counter), lambda b, count: b.atomic_rmw("add", count, count.type.pointee(1), "monotonic"))


_start_numba()
