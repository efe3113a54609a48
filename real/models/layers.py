"""The parts that hold weights. They start uninitialised, since a checkpoint is about to fill them."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

# From this many rows, widening the weights costs less than torch's emulation of 16-bit products.
_ROWS_WORTH_WIDENING = 12


@cache
def _emulated(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float16 and not torch.ops.mkldnn._is_mkldnn_fp16_supported()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cpu and len(x) >= _ROWS_WORTH_WIDENING and _emulated(x.dtype):
        return functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
    return functional.linear(x, weight, bias)


def empty_weight(*shape: int) -> nn.Parameter:
    """A weight with a shape and, until the model is placed on a device, no memory."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


class Linear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = empty_weight(out_features, in_features)
        self.bias = empty_weight(out_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class FusedLinear(Linear):
    """Several of a checkpoint's projections of one input, stacked so that they take one matrix product."""

    def __init__(self, in_features: int, parts: dict[str, int], bias: bool) -> None:
        super().__init__(in_features, sum(parts.values()), bias)
        self.parts = parts
        """Each projection's name in the checkpoint and its output size, in the order of stacking."""


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = empty_weight(vocab_size, hidden_size)

    def forward(self, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = empty_weight(size)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()  # Squares overflow float16.
        return (wide * (wide.square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype) * self.weight
