"""Attention in plain torch, on any device."""

from testbed.kernels import reference
from testbed.kernels.attention.paged import PagedAttention


class ReferenceAttention(PagedAttention):
    """Runs one sequence at a time. It reads their lengths on the host, so a CUDA graph cannot capture it."""

    kernels = reference
