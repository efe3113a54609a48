"""How the kernels are compiled and called."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit
from torch import Tensor

from testbed.kernels.cpu.emit import STORAGE_DTYPES

_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[:12]

# Helpers own no memory. Without Numba's runtime (_nrt) they skip its atomic reference counts.
helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, fastmath=False)
# This one may add in any order, which lets LLVM vectorise a sum.
summing_helper = njit(
    error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, fastmath={"reassoc", "contract"}
)


def kernel(parallel: bool) -> Callable[[Callable[..., None]], Any]:
    """Cached on disk. Numba watches only a kernel's own file, so the digest of all ours goes into its name."""

    def compiled(function: Callable[..., None]) -> Any:
        function.__qualname__ += f"_{_SOURCES}"
        # Only loops that say so are shared out.
        loops = parallel and dict.fromkeys(
            ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"), False
        )
        return njit(parallel=loops, nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True)(function)

    return compiled


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.view(STORAGE_DTYPES.get(tensor.dtype, tensor.dtype)).numpy()
