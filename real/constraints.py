"""Keeps a request to the tokens that its grammar allows."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from testbed.real.transfers import upload


class Constraint(Protocol):
    def allowed(self) -> np.ndarray | None:
        """A bit for each token that may follow the answer so far, in int32 words, lowest bit first. None allows all.

        It is asked once every earlier token is in the answer, and may be asked again after the one that ends it.
        """


def mask_logits(logits: Tensor, constrained: Sequence[tuple[int, Constraint]]) -> None:
    """Takes rows of `logits`, each with its constraint. A byte of a mask picks what is added to eight logits."""
    masks = {at: words.view(np.uint8) for at, own in constrained if (words := own.allowed()) is not None}
    device, vocab_size = logits.device, logits.shape[1]
    if logits.is_cpu:
        # A row at a time stays in the cache.
        rows, table = logits.numpy(), _addends(device).numpy()
        for at, mask in masks.items():
            rows[at] += table.take(mask, axis=0).reshape(-1)[:vocab_size]
    elif masks:
        addends = _addends(device).index_select(0, upload(np.concatenate(list(masks.values())), device).int())
        logits.index_add_(0, upload(np.array(list(masks)), device), addends.view(len(masks), -1)[:, :vocab_size])


@cache
def _addends(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf).astype(np.float32), device)
