"""Attention in Triton, for GPUs."""

from testbed.kernels import triton
from testbed.kernels.attention.paged import PagedAttention


class TritonAttention(PagedAttention):
    """Reads lengths and block tables on the device alone, so a CUDA graph can capture it."""

    kernels = triton
    supports_graphs = True
