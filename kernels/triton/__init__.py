"""Triton kernels for GPUs."""

from testbed.kernels.triton.attention import paged_attention
from testbed.kernels.triton.kv_write import write_kv

__all__ = ["paged_attention", "write_kv"]
