"""Plain torch on any device: the definition that the fast back ends are tested against."""

from testbed.kernels.reference.attention import paged_attention, write_kv

__all__ = ["paged_attention", "write_kv"]
