"""Lays a pool's replicas out as vLLM servers, and each server over its nodes."""

import math
from dataclasses import dataclass

from testbed.config.settings import Settings
from testbed.interop.exporters.vllm_replica import ReplicaFlags

HEAD_ADDRESS = "HEAD_NODE_IP"
_DATA_PARALLEL_RPC_PORT = 29550


@dataclass(frozen=True)
class ServerLines:
    """`count` independent servers, each of which takes one line on each of its nodes."""

    count: int
    node_lines: list[list[str]]
    notes: list[str]


def server_lines(flags: ReplicaFlags, may_share_port: bool) -> ServerLines:
    """Returns the lines that start a pool's replicas.

    `may_share_port` says whether vLLM's load balancer can stand for the router that was simulated.
    """
    settings = flags.settings
    tp = settings.tensor_parallel_size
    words = list(flags.words)
    notes = []
    ep = _expert_parallel_size(settings)
    if 1 < ep < tp:
        notes.append(f"vLLM has no --expert-parallel-size {ep} below the tensor size, so it will split every expert.")
    elif ep > 1:
        words.append("--enable-expert-parallel")
    dp = max(1, ep // tp)
    # With experts, vLLM's data-parallel ranks share them and step together. Without, they are independent.
    is_dense = flags.model is not None and flags.model.experts is None
    if is_dense and may_share_port and settings.replicas * settings.devices_per_replica <= settings.gpus_per_node:
        dp = settings.replicas
    if dp > 1:
        words += ["--data-parallel-size", str(dp)]

    if dp * settings.devices_per_replica <= settings.gpus_per_node:
        node_words: list[list[str]] = [[]]
    elif settings.devices_per_replica <= settings.gpus_per_node:
        node_words = _ranks_over_nodes(dp, settings.gpus_per_node // settings.devices_per_replica)
    elif flags.profile.has_multi_node_flags:
        node_words = _model_over_nodes(dp * _nodes_for(settings.devices_per_replica, settings.gpus_per_node))
    else:
        node_words = [["--distributed-executor-backend", "ray"]]
        notes.append(f"vLLM {settings.engine_version} spans nodes only on a Ray cluster. Start one on them first.")
    return ServerLines(settings.replicas // dp, [words + extra for extra in node_words], notes)


def _expert_parallel_size(settings: Settings) -> int:
    if settings.expert_parallel_size:
        return settings.expert_parallel_size
    if settings.enable_expert_parallel:
        return settings.tensor_parallel_size * settings.replicas
    return 1


def _nodes_for(gpus: int, gpus_per_node: int) -> int:
    """Returns the fewest nodes that hold equal shares of the GPUs, as vLLM needs."""
    return next(nodes for nodes in range(math.ceil(gpus / gpus_per_node), gpus + 1) if gpus % nodes == 0)


def _model_over_nodes(nodes: int) -> list[list[str]]:
    """Returns each node's flags where one replica spans several nodes."""
    lines = []
    for rank in range(nodes):
        words = ["--nnodes", str(nodes), "--node-rank", str(rank), "--master-addr", HEAD_ADDRESS]
        if rank > 0:
            words.append("--headless")
        lines.append(words)
    return lines


def _ranks_over_nodes(ranks: int, ranks_per_node: int) -> list[list[str]]:
    """Returns each node's flags where data-parallel ranks are shared out over nodes."""
    lines = []
    for first_rank in range(0, ranks, ranks_per_node):
        words = ["--data-parallel-size-local", str(min(ranks_per_node, ranks - first_rank))]
        words += ["--data-parallel-address", HEAD_ADDRESS, "--data-parallel-rpc-port", str(_DATA_PARALLEL_RPC_PORT)]
        if first_rank > 0:
            words += ["--headless", "--data-parallel-start-rank", str(first_rank)]
        lines.append(words)
    return lines
