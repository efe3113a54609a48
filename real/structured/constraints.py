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
    """Says which tokens may come next in one answer."""

    # Why it gave up, if it did.
    error: str | None

    def allowed(self) -> np.ndarray | None:
        """Returns a bit for each token that may follow the answer so far, in int32 words, lowest bit first.

        None allows all. It is called once every earlier token is in the answer, and may be again after the last.
        """

    def needs_no_mask(self, logits: np.ndarray) -> bool:
        """Whether the same token would be picked from these logits without one. False is always safe."""

    def after(self, token_id: int) -> "Constraint":
        """Returns a constraint for the answer as it is now followed by a draft. This one stays as it is."""


def mask_logits(logits: Tensor, constrained: Sequence[tuple[int, Constraint]]) -> None:
    """Sets the logits of forbidden tokens to minus infinity. `constrained` pairs rows with their constraints."""
    if logits.is_cpu:
        _mask_on_host(logits.numpy(), constrained)
    else:
        _mask_on_device(logits, constrained)


def _mask_on_host(logits: np.ndarray, constrained: Sequence[tuple[int, Constraint]]) -> None:
    for row, constraint in constrained:
        row_logits = logits[row]
        if constraint.needs_no_mask(row_logits):
            continue
        bitmask = constraint.allowed()
        if bitmask is not None:
            _mask_row(row_logits, bitmask)


def _mask_on_device(logits: Tensor, constrained: Sequence[tuple[int, Constraint]]) -> None:
    rows = []
    bitmasks = []
    for row, constraint in constrained:
        bitmask = constraint.allowed()
        if bitmask is not None:
            rows.append(row)
            bitmasks.append(bitmask)
    if not rows:
        return
    device = logits.device
    mask_bytes = upload(np.concatenate(bitmasks).view(np.uint8), device)
    biases = _biases_by_byte(device).index_select(0, mask_bytes.int()).view(len(rows), -1)
    logits.index_add_(0, upload(np.array(rows), device), biases[:, : logits.shape[1]])


@kernel(parallel=False)
def _mask_row(logits: np.ndarray, bitmask: np.ndarray) -> None:
    """Masks one row. Most words allow all of their tokens or none, and then their logits are not even read."""
    for index in range(len(bitmask)):
        word = bitmask[index]
        group = logits[32 * index : 32 * index + 32]
        if word == 0:
            for bit in range(len(group)):
                group[bit] = -np.inf
        elif word != -1:
            for bit in range(len(group)):
                group[bit] = group[bit] if (word >> bit) & 1 else np.float32(-np.inf)


@cache
def _biases_by_byte(device: torch.device) -> Tensor:
    """Returns, for each value of a mask's byte, what is added to its eight logits."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return upload(np.where(bits, 0, -np.inf).astype(np.float32), device)
