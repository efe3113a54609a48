"""Swaps blocks out to host memory and back in, and gives forks their own copy of a prompt's last block."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from testbed.policy.core.output import Copy
from testbed.real.worker.transfers import upload


def copy_blocks(copies: Sequence[Copy], forks: Sequence[tuple[int, int]], layers: Sequence[Tensor], owner: str) -> None:
    """Each layer has its blocks along dimension 1. What is swapped out is kept under the name of its `owner`.

    It goes layer by layer, since a long request's KV would not fit beside the pool a second time.
    """
    for parked, outward, _, first_block, block_ids in copies:
        ids = upload(np.array(block_ids, np.int64), device := layers[0].device)
        by_block = [layer.transpose(0, 1) for layer in layers]
        if outward:
            parked.data[owner] = [layer.index_select(0, ids).to("cpu", non_blocking=True) for layer in by_block]
        else:
            for layer, blocks in zip(by_block, parked.data[owner], strict=True):
                layer.index_copy_(0, ids, blocks[first_block:][: len(ids)].to(device, non_blocking=True))
    if forks:
        sources, targets = upload(np.array(forks).T, layers[0].device)
        for layer in layers:
            layer.index_copy_(1, targets, layer.index_select(1, sources))
