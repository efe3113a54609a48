"""How the kernels are compiled and called."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from torch import Tensor

from testbed.kernels.cpu.emit import STORAGE_DTYPES

_SOURCE_FILES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCE_FILES)).hexdigest()[:12]
# What Numba would run in parallel unasked. All of it is turned off, which leaves only `prange` loops.
_AUTO_PARALLEL = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")

# Helpers are called only from kernels, and allocate nothing. Without Numba's runtime (_nrt) they skip its atomic
# reference counts.
_helper = partial(njit, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
helper = _helper(fastmath=False)
# This one may add in any order, which lets LLVM vectorise a sum.
summing_helper = _helper(fastmath={"reassoc", "contract"})


def kernel(parallel: bool) -> Callable[[Callable[..., None]], Any]:
    """Returns a decorator that compiles a function which Python calls, and caches it on disk."""

    def compile_kernel(function: Callable[..., None]) -> Any:
        # Numba's cache watches only the kernel's own file, so a digest of this whole folder goes into the name.
        function.__qualname__ += f"_{_SOURCE_DIGEST}"
        options = dict.fromkeys(_AUTO_PARALLEL, False) if parallel else False
        return njit(parallel=options, nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True)(function)

    return compile_kernel


def as_array(tensor: Tensor) -> np.ndarray:
    """Returns a view of the tensor that Numba can take, with 16-bit floats as integers."""
    return tensor.view(STORAGE_DTYPES.get(tensor.dtype, tensor.dtype)).numpy()
