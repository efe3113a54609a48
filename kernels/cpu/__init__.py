"""Threaded, vectorised Numba kernels for CPUs. Only matrices and the cache are held in 16 bits or fewer."""

import torch

from testbed.kernels.cpu.attention import paged_attention
from testbed.kernels.cpu.decoder import fuse_layers
from testbed.kernels.cpu.elementwise import add_rms_norm, rotate_and_store, silu_and_multiply
from testbed.kernels.cpu.matrices import embed, grouped_linear, linear, pack, project

NAME = "cpu"
NEEDS_STARTUP_CHECK = False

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


def activation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32
