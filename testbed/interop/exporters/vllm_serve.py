"""The lines of a whole deployment, and notes on how to start them."""

import json
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from testbed.config.engines.registry import engine_profile
from testbed.config.settings import Settings, flag_name
from testbed.interop.exporters.resolved_pool import ResolvedPool
from testbed.interop.exporters.vllm_nodes import HEAD_ADDRESS, ServerLines, server_lines
from testbed.interop.exporters.vllm_replica import ReplicaFlags, setting_text

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class VllmAdvice(NamedTuple):
    """The commands that start a deployment on vLLM, and what they cannot say."""

    # A line for each kind of server and each of its nodes.
    command: str
    notes: list[str]


def serve_commands(settings: Settings, pools: Sequence[ResolvedPool], longest_request: int) -> VllmAdvice:
    """Returns the `vllm serve` lines for a deployment's pools. `longest_request` is the load's, in tokens."""
    may_share_port = len(pools) == 1 and not settings.changed("router") and settings.autoscale == "none"
    lines: list[str] = []
    how_to_start: list[str] = []
    notes: list[str] = []
    num_servers = 0
    for pool in pools:
        flags = ReplicaFlags(pool, longest_request)
        if pool.role in _KV_ROLES:
            connector = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[pool.role]}
            flags.words += ["--kv-transfer-config", json.dumps(connector, separators=(",", ":"))]
        servers = server_lines(flags, may_share_port)
        if len(pools) > 1 or servers.count > 1 or len(servers.node_lines) > 1:
            how_to_start.append(_how_to_start(pool, servers, len(lines) + 1, has_other_pools=len(pools) > 1))
        lines += map(shlex.join, servers.node_lines)
        notes += flags.notes + servers.notes + _left_out(pool.settings)
        num_servers += servers.count
    if num_servers > 1:
        how_to_start += _how_to_join(settings)
    return VllmAdvice("\n".join(lines), list(dict.fromkeys(how_to_start + notes)))


def _how_to_start(pool: ResolvedPool, servers: ServerLines, first_line: int, has_other_pools: bool) -> str:
    """Returns a note on which lines are a pool's, and how many of that server to start."""
    kind = "server" if pool.role == "combined" else f"{pool.role} server"
    if has_other_pools and not pool.settings.profile:
        kind += f" on {pool.settings.gpu}"
    nodes = len(servers.node_lines)
    if nodes == 1:
        return f"Line {first_line} is one {kind}. Start {servers.count}."
    return (
        f"Lines {first_line} to {first_line + nodes - 1} are one {kind}: a line for each of its {nodes} nodes, with "
        f"the first node's address for {HEAD_ADDRESS}. Start {servers.count}."
    )


def _how_to_join(settings: Settings) -> list[str]:
    """Returns a note on what must stand in front of several servers."""
    router = f"a {setting_text(settings.router)} router"
    if not settings.prefill_replicas:
        return [f"Put the servers behind {router}. Those on one node each need a --port and CUDA_VISIBLE_DEVICES."]
    return [
        f"Put the servers behind a proxy that sends each request to a prefill and then to a decode server, by {router}."
        " Set VLLM_NIXL_SIDE_CHANNEL_HOST to each node's address. Servers on one node each need a --port, "
        "CUDA_VISIBLE_DEVICES and VLLM_NIXL_SIDE_CHANNEL_PORT."
    ]


def _left_out(settings: Settings) -> list[str]:
    """Returns a note for each setting of the cluster that no `vllm serve` line holds."""
    notes = [
        f"The line leaves out {flag_name(name)}, which is set up apart."
        for name in filter(settings.changed, engine_profile(settings).external_settings)
    ]
    if settings.changed("kv_transfer"):
        notes.append(f"vLLM's NIXL connector has no --kv-transfer {settings.kv_transfer}, so it will do otherwise.")
    return notes
