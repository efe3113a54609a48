"""Plain torch on any device: the definition that the fast back ends are tested against."""

from testbed.kernels.reference.attention import paged_attention, rotate_and_store
from testbed.kernels.reference.dense import (
    activation_dtype,
    add_rms_norm,
    embed,
    fuse_layers,
    grouped_linear,
    linear,
    pack,
    project,
    silu_and_multiply,
)

NAME = "reference"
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
