"""Attention in Numba, for CPUs."""

from testbed.kernels import cpu
from testbed.kernels.attention.paged import PagedAttention


class CpuAttention(PagedAttention):
    """Runs the same kernels as the fused layers of `kernels/cpu/decoder.py` do."""

    kernels = cpu
    supports_fused_layers = True
