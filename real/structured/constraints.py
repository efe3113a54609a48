"""Keeps a request to the tokens that its grammar allows."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from testbed.kernels.cpu.compiling import kernel
from testbed.real.worker.transfers import upload


class Constraint(Protocol):
    def allowed(self) -> np.ndarray | None:
        """A bit for each token that may follow the answer so far, in int32 words, lowest bit first. None allows all.

        It is asked once every earlier token is in the answer, and may be asked again after the one that ends it.
        """

    def needs_no_mask(self, logits: np.ndarray) -> bool:
        """Whether the same token would be picked from these logits without one. False is always safe."""


def mask_logits(logits: Tensor, constrained: Sequence[tuple[int, Constraint]]) -> None:
    """Takes rows of `logits`, each with its constraint."""
    if logits.is_cpu:
        rows = logits.numpy()
        for at, own in constrained:
            if not own.needs_no_mask(row := rows[at]) and (words := own.allowed()) is not None:
                _mask_row(row, words)
    elif masks := {at: words for at, own in constrained if (words := own.allowed()) is not None}:
        device = logits.device
        octets = upload(np.concatenate(list(masks.values())).view(np.uint8), device)
        addends = _addends(device).index_select(0, octets.int()).view(len(masks), -1)
        logits.index_add_(0, upload(np.array(list(masks)), device), addends[:, : logits.shape[1]])


@kernel(parallel=False)
def _mask_row(logits: np.ndarray, words: np.ndarray) -> None:
    """Most words allow all of their tokens or none, and then their logits are not even read."""
    for at in range(len(words)):
        word, part = words[at], logits[32 * at : 32 * at + 32]
        if word == 0:
            for bit in range(len(part)):
                part[bit] = -np.inf
        elif word != -1:
            for bit in range(len(part)):
                part[bit] = part[bit] if word >> bit & 1 else np.float32(-np.inf)


@cache
def _addends(device: torch.device) -> Tensor:
    """For each byte of a mask, what is added to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf).astype(np.float32), device)
