"""Swaps blocks out to host memory and back in, and gives each fork a copy of its prompt's last block."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from testbed.policy.core.output import SwapCopy
from testbed.real.worker.transfers import upload


def copy_blocks(
    copies: Sequence[SwapCopy], forks: Sequence[tuple[int, int]], layers: Sequence[Tensor], cache_name: str
) -> None:
    """Runs a step's swaps, and then copies each fork's source block to its target.

    Each layer has its blocks along dimension 1. What is swapped out is kept under `cache_name`, since a drafter may
    have a cache beside the model's. It goes layer by layer, since a long request's KV would not fit beside the pool a
    second time.
    """
    for copy in copies:
        _swap(copy, layers, cache_name)
    if forks:
        sources, targets = upload(np.array(forks).T, layers[0].device)
        for layer in layers:
            layer.index_copy_(1, targets, layer.index_select(1, sources))


def _swap(copy: SwapCopy, layers: Sequence[Tensor], cache_name: str) -> None:
    offloaded, is_swap_out, _, first_block, block_ids = copy
    device = layers[0].device
    ids = upload(np.array(block_ids, np.int64), device)
    by_block = [layer.transpose(0, 1) for layer in layers]
    if is_swap_out:
        offloaded.data[cache_name] = [layer.index_select(0, ids).to("cpu", non_blocking=True) for layer in by_block]
        return
    for layer, host_blocks in zip(by_block, offloaded.data[cache_name], strict=True):
        needed = host_blocks[first_block : first_block + len(ids)]
        layer.index_copy_(0, ids, needed.to(device, non_blocking=True))
