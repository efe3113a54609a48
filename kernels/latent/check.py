"""Compares a back end's latent attention with the reference, at a model's own sizes."""

import torch
from torch import Tensor

from testbed.kernels.check import copy_to, is_close, scattered_batch
from testbed.kernels.interface import KernelBackend
from testbed.kernels.latent import latent_kernels, reference

# Each sequence's new tokens, and its context with them: prompts beside a decode, and then decodes with padding.
_BATCHES = (((3, 3), (1, 40), (2, 33)), ((1, 100), (1, 17), (1, 0)))


@torch.inference_mode()
def wrong_latent_kernels(
    ops: KernelBackend, like: Tensor, num_heads: int, rank: int, rope_dim: int, block_size: int
) -> list[str]:
    """Returns the names of the kernels that differ. `like` has the model's type and device."""
    kernels = latent_kernels(ops.NAME)
    generator = torch.Generator().manual_seed(0)
    dtype = ops.activation_dtype(like.dtype)
    width = rank + rope_dim
    scale = width**-0.5
    for lengths in _BATCHES:
        batch = scattered_batch(lengths, block_size, generator)
        device_batch = copy_to(batch, like.device)
        cache = torch.randn(1, batch.block_tables.numel(), block_size, width, generator=generator).to(like.dtype)
        device_cache = cache.to(like.device, copy=True)

        entries = torch.randn(len(batch.slots), width, generator=generator).to(dtype)
        reference.store(entries, cache, batch.slots)
        kernels.store(entries.to(like.device), device_cache, device_batch.slots)
        if not torch.equal(device_cache.cpu(), cache):
            return ["the writes to the latent cache"]

        query = torch.randn(len(entries), num_heads, width, generator=generator).to(dtype)
        actual = kernels.attend(query.to(like.device), device_cache, device_batch, rank, scale)
        if not is_close(actual, reference.attend(query, cache, batch, rank, scale), like.dtype):
            return ["the results of latent attention"]
    return []
