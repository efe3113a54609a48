"""Threaded, vectorised Numba kernels for CPUs."""

from testbed.kernels.cpu.attention import paged_attention
from testbed.kernels.reference import write_kv  # Only a copy, which torch does well enough.

__all__ = ["paged_attention", "write_kv"]
