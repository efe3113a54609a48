"""Triton kernels for GPUs. Matrix products are left to torch, but for quantised weights and experts."""

from testbed.kernels.reference import activation_dtype, embed, pack
from testbed.kernels.triton.attention import paged_attention
from testbed.kernels.triton.dense import add_rms_norm, silu_and_multiply
from testbed.kernels.triton.experts import grouped_linear
from testbed.kernels.triton.products import linear, project
from testbed.kernels.triton.rotation import rotate_and_store

__all__ = [
    "activation_dtype",
    "add_rms_norm",
    "embed",
    "grouped_linear",
    "linear",
    "pack",
    "paged_attention",
    "project",
    "rotate_and_store",
    "silu_and_multiply",
]
