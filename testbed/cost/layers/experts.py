"""The device time of the routed experts of MoE layers."""

from testbed.cost.constants import Constants
from testbed.cost.deployment import Deployment
from testbed.cost.formats import ACTIVATION_BYTES
from testbed.cost.kernels import ExpertLoad, Kernels, expert_load, experts_roofline_ns
from testbed.cost.layers.operator_time import OperatorTime
from testbed.cost.network import Network, collective_ns
from testbed.models.mlps import MoeSpec

# Choosing experts, sorting rows, two grouped products, the activation, and summing the results.
_KERNELS_PER_LAYER = 6
# Between replicas that share experts, tokens go out and results come back.
_ALL_TO_ALLS_PER_LAYER = 2


class ExpertsCost:
    """The experts' products and the traffic that brings them their tokens. A dense model has neither."""

    def __init__(self, deployment: Deployment, constants: Constants, kernels: Kernels, network: Network) -> None:
        self._deployment = deployment
        self._constants = constants
        self._kernels = kernels
        self._network = network

    @property
    def kernel_count(self) -> int:
        """How many kernels a step launches for the routed experts of all layers."""
        per_layer = _KERNELS_PER_LAYER
        if self._deployment.lockstep > 1:
            per_layer += _ALL_TO_ALLS_PER_LAYER
        return per_layer * self._deployment.model.num_moe_layers

    def operators(self, tokens: int, busiest_rank_tokens: int) -> list[OperatorTime]:
        """Returns their times for the `tokens` of all replicas that share the experts."""
        moe = self._deployment.model.experts
        if moe is None:
            return []
        operators = [self._products(moe, tokens)]
        if self._deployment.lockstep > 1:
            operators.append(self._all_to_all(moe, busiest_rank_tokens))
        return operators

    def _products(self, moe: MoeSpec, tokens: int) -> OperatorTime:
        deployment = self._deployment
        constants = self._constants
        parameters = deployment.expert_parameters
        load = expert_load(tokens, moe.num_experts, moe.experts_per_token, deployment.ep, constants.expert_skew)
        # Reading follows the experts touched, and arithmetic the rows, so each slowdown scales one of them.
        slowed = ExpertLoad(
            load.experts * constants.expert_bandwidth_slowdown, load.rows * constants.expert_compute_slowdown
        )
        time_ns = sum(
            layers * self._kernels.experts_ns(fmt, slowed, parameters, deployment.model.hidden_size)
            for fmt, layers in deployment.expert_formats.items()
        )
        main_format = deployment.expert_formats.most_common(1)[0][0]
        compute_ns, memory_ns = experts_roofline_ns(deployment.gpu, main_format, load, parameters)
        return OperatorTime("experts", time_ns, "compute" if compute_ns > memory_ns else "bandwidth")

    def _all_to_all(self, moe: MoeSpec, tokens: int) -> OperatorTime:
        deployment = self._deployment
        model = deployment.model
        # A token goes once to each GPU that has any of its experts.
        copies = deployment.ep * (1 - (1 - 1 / deployment.ep) ** moe.experts_per_token)
        sent_bytes = tokens / deployment.tp * copies * model.hidden_size * ACTIVATION_BYTES
        one_way_ns = collective_ns(self._network.all_to_all_ns(deployment.ep, sent_bytes), self._constants)
        return OperatorTime("all-to-all", _ALL_TO_ALLS_PER_LAYER * model.num_moe_layers * one_way_ns, "network")
