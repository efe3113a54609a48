"""Paged attention with ALiBi, in plain torch on any device. No other back end has it."""

from functools import partial

import torch

from testbed.kernels import reference
from testbed.kernels.attention.base import AttentionSpec
from testbed.kernels.attention.paged import PagedStep
from testbed.kernels.attention.reference import ReferenceAttention
from testbed.kernels.interface import AttentionBatch


def alibi_slopes(num_heads: int) -> list[float]:
    """Returns by how much each head lowers a score for each token of distance (Press et al., 2022).

    A power of two of heads has a geometric series that ends at 1/256. Any more heads take the steps in between.
    """
    in_series = 1 << (num_heads.bit_length() - 1)
    steps = [head + 1.0 for head in range(in_series)]
    steps += [head + 0.5 for head in range(num_heads - in_series)]
    return [2 ** (-8 * step / in_series) for step in steps]


class AlibiAttention(ReferenceAttention):
    """The reference attention, with a slope for each query head on this device."""

    takes_routes = False
    supports_graphs = False

    def __init__(self, spec: AttentionSpec, slopes: list[float]) -> None:
        super().__init__(spec)
        self._slopes = torch.tensor(slopes, dtype=torch.float32)

    def build_metadata(self, batch: AttentionBatch) -> PagedStep:
        slopes = self._slopes.to(batch.slots.device)
        attend = partial(reference.paged_attention, batch=batch, window=self.spec.window, alibi_slopes=slopes)
        return PagedStep(batch.slots, attend)
