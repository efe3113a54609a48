"""Limits how long torch's threads, on which Numba's loops run too, spin at a barrier before they sleep.

Beside a busy process, Linux may put two of them on one core. The one that spins then keeps the core from the one that
it waits for. With GNU OpenMP's default that costs 8 ms at each of a step's hundreds of barriers.
"""

import importlib
import os
import platform

# Over a millisecond of x86's `pause`. On a quiet machine that outlasts the waits within a step and between two.
_SPIN_COUNT = 50_000


def import_torch_with_short_spins() -> None:
    """Imports torch, whose OpenMP reads its settings only then. A user's own settings hold."""
    is_set_by_user = "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ
    # On other processors a spin is many times shorter as it is.
    if is_set_by_user or platform.machine() != "x86_64":
        return
    os.environ["GOMP_SPINCOUNT"] = str(_SPIN_COUNT)
    try:
        importlib.import_module("torch")
    finally:
        # Other programs that this one starts, such as a server to measure, keep their own default.
        del os.environ["GOMP_SPINCOUNT"]
