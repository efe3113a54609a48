"""Keeps a request to the tokens that its grammar allows."""

from collections.abc import Sequence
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
    """Takes rows of `logits`, each with its constraint."""
    for at, constraint in constrained:
        if (words := constraint.allowed()) is not None:
            bits = np.unpackbits(words.view(np.uint8), count=logits.shape[1], bitorder="little")
            logits[at].masked_fill_(upload(bits == 0, logits.device), -torch.inf)
