"""What the real engine needs to know of a model's experts, and of how tokens choose among them."""

from dataclasses import dataclass
from typing import Any

from testbed.kernels.interface import Routing
from testbed.models.mlps import MoeSpec

# The one `scoring_func` of each family, and its values of `topk_method`. The first of those is the default.
DEEPSEEK_ROUTERS = {
    "deepseek_v2": ("softmax", ("greedy", "group_limited_greedy")),
    "deepseek_v3": ("sigmoid", ("noaux_tc",)),
}


class UnsupportedExpertsError(Exception):
    """A config asks for experts that the engine cannot compute."""


@dataclass(frozen=True)
class ExpertsConfig:
    """The experts of every layer that has some. Each routed one is as wide as the model's `intermediate_size`."""

    count: int
    routing: Routing
    # In a checkpoint: the name of their module, and those of an expert's gate, up and down projections.
    module: str
    projections: tuple[str, str, str]
    # Those that this worker has.
    local: range
    # The width of the shared experts together, or 0.
    shared_size: int


def read_experts(moe: MoeSpec, family: str, hf_config: Any) -> ExpertsConfig:
    """Adds to the experts' sizes what their family and config say. Raises `UnsupportedExpertsError`."""
    module = "mlp"
    projections = ("gate_proj", "up_proj", "down_proj")
    if family in DEEPSEEK_ROUTERS:
        routing = _deepseek_routing(moe, family, hf_config)
    elif moe.shared_intermediate_size:
        raise UnsupportedExpertsError(f"shared experts are not supported in a {family} model.")
    elif family == "mixtral":
        routing = Routing(moe.experts_per_token, normalizes=True)
        module = "block_sparse_moe"
        projections = ("w1", "w3", "w2")
    else:
        routing = Routing(moe.experts_per_token, hf_config.norm_topk_prob)
    all_experts = range(moe.num_experts)
    return ExpertsConfig(moe.num_experts, routing, module, projections, all_experts, moe.shared_intermediate_size)


def _deepseek_routing(moe: MoeSpec, family: str, hf_config: Any) -> Routing:
    scoring, methods = DEEPSEEK_ROUTERS[family]
    if getattr(hf_config, "scoring_func", scoring) != scoring:
        raise UnsupportedExpertsError(f"a {family} model's scoring_func must be {scoring}.")
    method = getattr(hf_config, "topk_method", methods[0])
    if method not in methods:
        raise UnsupportedExpertsError(f"a {family} model's topk_method must be {' or '.join(methods)}.")
    # DeepSeek's code, vLLM and transformers each compute something else for this, and no published model has it.
    if family == "deepseek_v2" and hf_config.norm_topk_prob:
        raise UnsupportedExpertsError(f"norm_topk_prob is not supported in a {family} model.")
    if getattr(hf_config, "mlp_bias", False):
        raise UnsupportedExpertsError(f"mlp_bias is not supported in a {family} model.")
    routing = Routing(
        per_token=moe.experts_per_token,
        normalizes=bool(hf_config.norm_topk_prob),
        is_sigmoid=scoring == "sigmoid",
        scale=float(hf_config.routed_scaling_factor),
    )
    if method == "greedy":
        return routing
    routing = routing._replace(groups=hf_config.n_group or 1, groups_per_token=hf_config.topk_group or 1)
    _check_groups(routing, moe.num_experts)
    return routing


def _check_groups(routing: Routing, num_experts: int) -> None:
    groups = routing.groups
    if groups < 1 or num_experts % groups or num_experts // groups < routing.scores_per_group:
        raise UnsupportedExpertsError(
            f"n_group {groups} does not divide {num_experts} experts into groups of {routing.scores_per_group} or more."
        )
    fewest_groups = -(-routing.per_token * groups // num_experts)
    if not fewest_groups <= routing.groups_per_token <= groups:
        raise UnsupportedExpertsError(f"topk_group must be from {fewest_groups} to {groups}.")
