"""A mixture of experts. No shape depends on the routing, so a graph can capture it."""

import torch
from torch import Tensor

from testbed.kernels.interface import KernelBackend, Layers


def mix_experts(ops: KernelBackend, x: Tensor, layer: Layers) -> Tensor:
    """The weighted sum over those of each token's experts that are held here."""
    assert layer.router
    assert layer.routing
    (per_token, normalizes, first), held = layer.routing, len(layer.down.weight)
    weights, chosen = ops.linear(x, layer.router).float().softmax(dim=-1).topk(per_token)
    if normalizes:
        weights /= weights.sum(dim=-1, keepdim=True)
    experts, order = chosen.flatten().sort()
    starts = torch.searchsorted(experts, torch.arange(first, first + held + 1, device=x.device), out_int32=True)
    inner = ops.silu_and_multiply(ops.grouped_linear(x.index_select(0, order // per_token), layer.gate_up, starts))
    by_expert = ops.grouped_linear(inner, layer.down, starts)
    by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert).view(len(x), per_token, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], by_token)[:, 0]
