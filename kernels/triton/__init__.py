"""Triton kernels for GPUs. Matrix products are left to torch, except those of quantised weights and experts."""

from testbed.kernels.reference import activation_dtype, embed, fuse_layers, pack
from testbed.kernels.triton.attention import paged_attention
from testbed.kernels.triton.dense import add_rms_norm, silu_and_multiply
from testbed.kernels.triton.experts import grouped_linear
from testbed.kernels.triton.quantized_linear import linear, project
from testbed.kernels.triton.rotation import rotate_and_store

NAME = "triton"
NEEDS_STARTUP_CHECK = True

__all__ = [
    "NAME",
    "NEEDS_STARTUP_CHECK",
    "activation_dtype",
    "add_rms_norm",
    "embed",
    "fuse_layers",
    "grouped_linear",
    "linear",
    "pack",
    "paged_attention",
    "project",
    "rotate_and_store",
    "silu_and_multiply",
]
