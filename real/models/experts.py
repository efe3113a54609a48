"""A mixture of experts. No shape depends on the routing, so a graph can capture it."""

import torch
from torch import Tensor

from testbed.kernels.interface import KernelBackend, Layers


def mix_experts(ops: KernelBackend, x: Tensor, layer: Layers) -> Tensor:
    """Returns, for each token, the weighted sum of the outputs of its experts that this worker has."""
    assert layer.router
    assert layer.routing
    per_token, normalizes, first_expert = layer.routing
    weights, expert_ids = ops.linear(x, layer.router).float().softmax(dim=-1).topk(per_token)
    if normalizes:
        weights /= weights.sum(dim=-1, keepdim=True)

    # There is a row for each token and each of its experts. Sorting gives every expert one run of rows.
    sorted_ids, source_rows = expert_ids.flatten().sort()
    boundary_ids = torch.arange(first_expert, first_expert + len(layer.down.weight) + 1, device=x.device)
    starts = torch.searchsorted(sorted_ids, boundary_ids, out_int32=True)

    source_tokens = source_rows // per_token
    activated = ops.silu_and_multiply(ops.grouped_linear(x.index_select(0, source_tokens), layer.gate_up, starts))
    by_expert = ops.grouped_linear(activated, layer.down, starts)
    by_token = torch.empty_like(by_expert).index_copy_(0, source_rows, by_expert).view(len(x), per_token, -1)
    return torch.bmm(weights.to(x.dtype)[:, None], by_token)[:, 0]
