"""Traffic between the GPUs of a deployment, which fill one node after another."""

import math

from testbed.cost.constants import Constants
from testbed.cost.kernels import Kernels

# Usual figures for RDMA between nodes. No measurement here checks them.
_NETWORK_HOP_NS = 10_000
_NETWORK_EFFICIENCY = 0.8


def collective_ns(benchmark_ns: float, constants: Constants) -> float:
    """Returns a collective's time within a model, given its time in a benchmark. Among one GPU both are 0."""
    if not benchmark_ns:
        return 0.0
    return benchmark_ns * constants.collective_slowdown + constants.collective_wait_us * 1e3


class Network:
    def __init__(self, kernels: Kernels, gpus_per_node: int, network_gb_s: float) -> None:
        self._kernels = kernels
        self._gpus_per_node = gpus_per_node
        self._bytes_per_ns = network_gb_s * _NETWORK_EFFICIENCY

    def all_reduce_ns(self, gpus: int, message_bytes: float) -> float:
        """Within each node, and then between nodes with each GPU carrying its share."""
        local, nodes = self._spread(gpus)
        total_ns = self._local_ns(local, 2 * (local - 1) / local * message_bytes)
        if nodes > 1:
            sent_bytes = 2 * (nodes - 1) / nodes * message_bytes / local
            total_ns += 2 * math.ceil(math.log2(nodes)) * _NETWORK_HOP_NS + sent_bytes / self._bytes_per_ns
        return total_ns

    def all_to_all_ns(self, gpus: int, bytes_per_gpu: float) -> float:
        """Each GPU sends an equal part of its bytes to every GPU. The two kinds of link work at once."""
        local, nodes = self._spread(gpus)
        remote_ns = _NETWORK_HOP_NS + (gpus - local) / gpus * bytes_per_gpu / self._bytes_per_ns if nodes > 1 else 0
        return max(self._local_ns(local, (local - 1) / gpus * bytes_per_gpu), remote_ns)

    def send_ns(self, from_gpu: int, to_gpu: int, message_bytes: float) -> float:
        if from_gpu // self._gpus_per_node == to_gpu // self._gpus_per_node:
            return self._local_ns(2, message_bytes)
        return _NETWORK_HOP_NS + message_bytes / self._bytes_per_ns

    def _spread(self, gpus: int) -> tuple[int, int]:
        return min(gpus, self._gpus_per_node), -(-gpus // self._gpus_per_node)

    def _local_ns(self, gpus: int, sent_bytes: float) -> float:
        return self._kernels.exchange_ns(gpus, sent_bytes) if gpus > 1 else 0.0
