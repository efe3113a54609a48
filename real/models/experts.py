"""A mixture of experts. No shape depends on the routing, so a graph can capture it."""

import torch
from torch import Tensor

from testbed.kernels.interface import KernelBackend, Layers, Routing


def mix_experts(ops: KernelBackend, x: Tensor, layer: Layers) -> Tensor:
    """Returns, for each token, the weighted sum of the outputs of its experts that this worker has."""
    assert layer.router
    routing = layer.routing
    assert routing
    weights, expert_ids = _route(ops.linear(x, layer.router).float(), routing, layer.correction_bias)

    # There is a row for each token and each of its experts. Sorting gives every expert one run of rows.
    sorted_ids, source_rows = expert_ids.flatten().sort()
    boundary_ids = torch.arange(routing.first, routing.first + len(layer.down.weight) + 1, device=x.device)
    starts = torch.searchsorted(sorted_ids, boundary_ids, out_int32=True)

    source_tokens = source_rows // routing.per_token
    activated = ops.silu_and_multiply(ops.grouped_linear(x.index_select(0, source_tokens), layer.gate_up, starts))
    by_expert = ops.grouped_linear(activated, layer.down, starts)
    by_token = torch.empty_like(by_expert).index_copy_(0, source_rows, by_expert).view(len(x), routing.per_token, -1)
    mixed = torch.bmm(weights.to(x.dtype)[:, None], by_token)[:, 0]
    if layer.shared_gate_up and layer.shared_down:
        mixed += ops.linear(ops.silu_and_multiply(ops.linear(x, layer.shared_gate_up)), layer.shared_down)
    return mixed


def _route(logits: Tensor, routing: Routing, correction_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the weights and the numbers of each token's experts."""
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(dim=-1)
    ranked = scores if correction_bias is None else scores + correction_bias
    if routing.groups_per_token < routing.groups:
        ranked = _within_best_groups(ranked, routing)
    weights, expert_ids = ranked.topk(routing.per_token)
    if correction_bias is not None:
        weights = scores.gather(1, expert_ids)
    if routing.normalizes:
        total = weights.sum(dim=-1, keepdim=True)
        if routing.is_sigmoid:
            # Unlike a softmax, all of a token's sigmoids can round to 0.
            total += 1e-20
        weights /= total
    if routing.scale != 1:
        weights *= routing.scale
    return weights, expert_ids


def _within_best_groups(scores: Tensor, routing: Routing) -> Tensor:
    """Returns the scores, with -inf for the experts outside each token's best groups."""
    by_group = scores.unflatten(1, (routing.groups, -1))
    group_scores = by_group.topk(routing.scores_per_group).values.sum(dim=-1)
    best_groups = group_scores.topk(routing.groups_per_token).indices
    penalties = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0.0)
    return (by_group + penalties[:, :, None]).flatten(1)
