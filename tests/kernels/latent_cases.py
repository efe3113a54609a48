"""Checks of the Triton kernels of latent attention, for a process that has chosen the interpreter or the compiler."""

import torch

from testbed.kernels.check import scattered_batch
from testbed.kernels.latent.check import wrong_latent_kernels


def wrong_kernels(dtype, device):
    """No size fills its tiles."""
    from testbed.kernels import triton

    return wrong_latent_kernels(triton, torch.empty(0, dtype=dtype, device=device), 20, 24, 8, block_size=8)


def build_kernels(capability):
    """At DeepSeek-V3's sizes on one of eight GPUs."""
    from testbed.kernels.latent import triton
    from tests.kernels.triton_builds import only_compiling

    batch = scattered_batch(((1, 40), (2, 9)), 16, torch.Generator())
    cache = torch.empty(1, 6, 16, 576, dtype=torch.bfloat16)
    with only_compiling(capability) as builds:
        triton.store(cache.new_empty(3, 576), cache, batch.slots)
        triton.attend(cache.new_empty(3, 16, 576), cache, batch, 512, 0.1)
    return builds
