"""Joins a file's servers and its router into the settings of one deployment."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from testbed.config.engines.launch_parts import nodes_for
from testbed.config.engines.registry import load_profile
from testbed.config.engines.vllm_releases import parse_version
from testbed.config.fields import listed
from testbed.config.settings import FLAGS, Settings, flag_name
from testbed.cost.gpus import find_gpu
from testbed.errors import InputError
from testbed.interop.importers.deployments.arguments import Arguments
from testbed.interop.importers.deployments.clashes import check_no_clash
from testbed.interop.importers.deployments.pass_through import passed_through
from testbed.interop.importers.deployments.processes import Process
from testbed.interop.importers.deployments.redaction import redacted
from testbed.interop.importers.deployments.routers import router_values
from testbed.interop.importers.deployments.server_reader import Server, ServerReader, Values
from testbed.interop.importers.deployments.sglang_reader import SglangReader
from testbed.interop.importers.deployments.trtllm_reader import TrtllmReader
from testbed.interop.importers.deployments.vllm_reader import VllmReader

_READERS: dict[str, type[ServerReader]] = {"vllm": VllmReader, "sglang": SglangReader, "trtllm": TrtllmReader}
_ADDRESS = ("host", "port")
_GATEWAYS = ("vllm-router", "sglang-router")
_ACCESS_CONTROL = re.compile(r"api_key|jwt|tls|cert_path")
_SIDES = ("prefill", "decode")


def fleet_values(processes: Sequence[Process], given: Mapping[str, Any], warnings: list[str]) -> Values:
    """Returns the settings of the deployment that the processes make. Raises `InputError`."""
    servers = [
        _read(process, given, warnings) for process in processes if process.program in _READERS and process.count
    ]
    if not servers:
        raise InputError(
            "it starts no server, or only 0 replicas of one. It should hold a `vllm serve`, SGLang or `trtllm-serve` "
            "command, vLLM's YAML, a systemd unit, a Dockerfile, a Compose file or Kubernetes manifests."
        )
    heads = [server for server in servers if not server.is_follower] or servers[:1]
    _check_related(heads)
    check_no_clash(heads)
    for server in heads:
        _warn_of_idle_gpus(server, warnings)
    routers = [process for process in processes if process.program not in _READERS]
    # nginx may stand before the router that chooses.
    router = min(routers, key=lambda process: process.program == "nginx", default=None)
    if router:
        # Clients reach the router, so its address is the deployment's.
        listening = Arguments(router, {}).take(*_ADDRESS)
        for server in heads:
            server.left = [argument for argument in server.left if argument.key not in _ADDRESS] + listening
        _keep_access_control(router, heads, warnings)
    if any(server.role == "prefill" for server in heads):
        values = _disaggregated(heads, warnings)
    else:
        values = _combined(heads, warnings)
    num_servers = sum(server.process.count for server in heads)
    if router and "replicas" not in given:
        _warn_of_other_workers(router, num_servers, warnings)
    if router and num_servers > 1 and ("router" not in given or router.program in _GATEWAYS):
        return _with_router(values, router, given, warnings)
    if "router" in given or num_servers == 1:
        return values
    if "router" not in values:
        warnings.append(f"The file names no router, so its {num_servers} servers take turns. See --router.")
    return {"router": "round-robin"} | values


def _with_router(values: Values, router: Process, given: Mapping[str, Any], warnings: list[str]) -> Values:
    """Adds the file's router and its parameters, unless the user names another."""
    routing = router_values(router, [] if "router" in given else warnings)
    if "router" in given and routing["router"] not in listed(given["router"]):
        return values
    if routing["router"] == "cache-aware" and _refuses_to_tokenise(values):
        warnings.append(
            "These servers lack --enable-scale-out, so vllm-router 0.1.17 cannot match their prompts and picks the "
            "fewest requests. The simulation matches prefixes. Add the flag, or give --router fewest-requests."
        )
    if "policy_param" in routing:
        routing["policy_param"] |= values.get("policy_param", {})
    return values | routing


def _warn_of_other_workers(router: Process, num_servers: int, warnings: list[str]) -> None:
    listed = Arguments(router, {"--static-backends": "--worker-urls"}).peek("--worker-urls")
    urls = {url for argument in listed for value in argument.values for url in value.split(",")}
    if len(urls) > num_servers:
        warnings.append(
            f"The router names {len(urls)} workers, and the file starts {num_servers}. Only those that it starts are "
            "simulated. Give --replicas and --router for all of them."
        )


def _refuses_to_tokenise(values: Values) -> bool:
    """Says whether the servers answer a request to render a prompt with 403, as vLLM 0.36 does by default."""
    if values["engine"] != "vllm" or "--enable-scale-out" in values.get("extra_args", ()):
        return False
    return parse_version(load_profile("vllm", values.get("engine_version")).release) >= (0, 36)


def _keep_access_control(router: Process, servers: Sequence[Server], warnings: list[str]) -> None:
    """Gives the servers the key that SGLang's router asks of clients, and warns of the checks that an export loses."""
    arguments = Arguments(router, {})
    if router.program == "sglang-router" and servers[0].process.program != "trtllm":
        key = arguments.take("--api-key")
        for server in servers:
            if all(argument.key != "api_key" for argument in server.left):
                server.left += key
    lost = [argument.flag for argument in arguments.left if _ACCESS_CONTROL.search(argument.key)]
    if lost:
        warnings.append(f"An export will lack the router's {', '.join(lost)}. Add that to it before you start it.")


def _read(process: Process, given: Mapping[str, Any], warnings: list[str]) -> Server:
    warnings += process.warnings
    try:
        return _READERS[process.program](process, given, warnings).read()
    except InputError as error:
        if not process.place or str(error).startswith(process.place):
            raise
        raise InputError(f"{process.place}: {error}") from None


def _check_related(servers: Sequence[Server]) -> None:
    first = servers[0]
    for other in servers[1:]:
        for name in ("engine", "model"):
            if first.values.get(name) != other.values.get(name):
                differing = " and ".join(redacted(str(server.values.get(name))) for server in (first, other))
                raise InputError(
                    f"it holds two unrelated servers: {first.process.place} and {other.process.place} have different "
                    f"{name}s, {differing}. Keep one in the file."
                )


def _warn_of_idle_gpus(server: Server, warnings: list[str]) -> None:
    process = server.process
    reserved = process.reserved_gpus * server.nodes
    used = _num_gpus(server.values)
    if reserved > used:
        warnings.append(
            f"{process.place} reserves {reserved} GPUs for a server whose flags use {used}. The others are idle, and "
            "are left out of its cost."
        )


def _num_gpus(values: Values) -> int:
    """Returns the GPUs of one server, with all its data-parallel ranks."""
    return int(values.get("tensor_parallel_size", 1) * values.get("pipeline_parallel_size", 1) * values["replicas"])


def _combined(servers: Sequence[Server], warnings: list[str]) -> Values:
    pools = _pools(servers, warnings, has_peers=False)
    if len(pools) == 1:
        return pools[0]
    shared, own = _split(pools, ())
    return shared | {"pool": own}


def _disaggregated(servers: Sequence[Server], warnings: list[str]) -> Values:
    sides = []
    for side in _SIDES:
        members = [server for server in servers if (server.role or "decode") == side]
        pools = _pools(members, warnings, has_peers=True)
        if not pools:
            raise InputError("it has prefill servers and no decode servers. Put both in the file.")
        if len(pools) > 1:
            raise InputError(f"its {side} servers differ from each other, and a side has one layout. Keep one kind.")
        sides.append(pools[0])
    prefill, decode = sides
    # The decode side says how to draft.
    prefill.pop("speculative_config", None)
    if not load_profile(decode["engine"]).handoff.decode_caches_prefixes and "enable_prefix_caching" in decode:
        prefill.setdefault("enable_prefix_caching", None)
    shared, own = _split(sides, ("kv_cache_dtype",))
    for side, values in zip(_SIDES, own, strict=True):
        shared[f"{side}_replicas"] = values.pop("replicas")
        if chosen := {name: value for name, value in values.items() if value is not None}:
            shared[f"{side}_config"] = chosen
    return shared


def _pools(servers: Sequence[Server], warnings: list[str], has_peers: bool) -> list[Values]:
    """Returns the settings of each kind of server, with all its replicas. Servers of a kind may differ in ports."""
    kinds: list[list[Server]] = []
    for server in servers:
        kind = next((kind for kind in kinds if kind[0].values == server.values), None)
        if kind is None:
            kinds.append([server])
        else:
            kind.append(server)
    pools = []
    for kind in kinds:
        first = kind[0]
        unmodelled = [server.left + ([] if has_peers else server.connector) for server in kind]
        extras = [passed_through(server.process, left, warnings) for server, left in zip(kind, unmodelled, strict=True)]
        values = first.values | extras[0] | _node_size(first)
        values["replicas"] *= sum(map(_num_servers, kind))
        if first.shares_experts:
            values["attn_dp_size"] = first.values["replicas"]
        pools.append(values)
    return pools


def _num_servers(server: Server) -> int:
    """Returns how many servers a process's replicas make. In a StatefulSet, each node of a server is a replica."""
    process = server.process
    if process.nodes == 1 and process.count % server.nodes == 0:
        return process.count // server.nodes
    return process.count


def _node_size(server: Server) -> Values:
    """Returns `gpus_per_node` if a server is spread over more nodes than it needs of the usual size."""
    values = server.values
    gpus = _num_gpus(values)
    if server.nodes == 1 or gpus < server.nodes:
        return {}
    usual = find_gpu(values.get("gpu", Settings().gpu)).gpus_per_node
    if server.nodes == nodes_for(gpus, usual):
        return {}
    return {"gpus_per_node": math.ceil(gpus / server.nodes)}


def _split(pools: Sequence[Values], must_match: Sequence[str]) -> tuple[Values, list[Values]]:
    """Returns the settings that all pools share, and each pool's own. Raises `InputError` if one cannot differ."""
    first = pools[0]
    shared = {name: value for name, value in first.items() if all(pool.get(name) == value for pool in pools)}
    shared.pop("replicas", None)
    own = [{name: value for name, value in pool.items() if name not in shared} for pool in pools]
    for values in own:
        for name in list(values):
            if FLAGS[name].scope == "fleet" or name in ("kv_tier", "kv_tier_gib", "max_queue"):
                # The simulator has one for the whole deployment.
                shared.setdefault(name, values.pop(name))
            elif FLAGS[name].scope == "cluster" or name in must_match:
                raise InputError(f"its servers differ in {flag_name(name)}, which they must share. Make them alike.")
        values |= values.pop("policy_param", {})
    return shared, own
