"""Starts an engine's other ranks: as processes on this machine, or as tasks on a Ray cluster."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from testbed.errors import InputError
from testbed.ray_cluster import attached
from testbed.real.parallel.mesh import LOOPBACK
from testbed.real.worker.device import Device
from testbed.serving.processes import python_command, python_environment

_PLACING_S, _STARTING_S = 20, 300
_TOKEN_BYTES = 32
# A machine that stays silent for this long is taken to be lost.
_SILENCE_S = 6


class Post(NamedTuple):
    device: str
    threads: int


class Placement(NamedTuple):
    # Where the others reach this machine.
    host: str
    # By rank.
    posts: list[Post]
    # From rank 1 on.
    connections: list[Connection]


def place_here(count: int, first: Device, stack: ExitStack) -> Placement:
    """GPUs are taken in order from `first`. Raises `InputError`."""
    index, threads = first.torch_device.index or 0, max(1, torch.get_num_threads() // count)
    if first.is_gpu and index + count > torch.cuda.device_count():
        raise InputError(
            f"This layout needs {count} GPUs from cuda:{index} on, and torch sees {torch.cuda.device_count()} in all. "
            "Lower --tensor-parallel-size or --pipeline-parallel-size, or give --ray-address."
        )
    connections = []
    for _ in range(count - 1):
        ours, theirs = socket.socketpair()
        connections.append(Connection(ours.detach()))
        with theirs:
            command = [*python_command("testbed.real.parallel.rank"), str(theirs.fileno())]
            # In a session of its own, so that Ctrl-C does not reach it while a server drains.
            process = subprocess.Popen(
                command, stdout=2, pass_fds=[theirs.fileno()], env=python_environment(), start_new_session=True
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
    names = [f"cuda:{index + rank}" if first.is_gpu else "cpu" for rank in range(count)]
    return Placement(LOOPBACK, [Post(name, threads) for name in names], connections)


def place_on_ray(address: str, count: int, first: Device, stack: ExitStack) -> Placement:
    """Rank 0's device is reserved on this machine too. Neighbouring ranks share a node. Raises `InputError`."""
    stack.enter_context(attached(address))
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    host, resource = ray.util.get_node_ip_address(), "GPU" if first.is_gpu else "CPU"
    bundles = [{resource: 1.0} for _ in range(count)]
    bundles[0][f"node:{host}"] = 0.001
    group = ray.util.placement_group(bundles, strategy="PACK")
    stack.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
    if not group.wait(_PLACING_S):
        raise InputError(f"--ray-address {address}: it has no {count} free {resource}s with one on this machine.")
    node_of = ray.util.placement_group_table(group)["bundles_to_node_id"]
    by_rank = sorted(range(count), key=lambda bundle: (node_of[bundle] != node_of[0], node_of[bundle]))

    def start(function: Any, bundle: int, *arguments: Any) -> Any:
        needs = {"num_cpus": int(not first.is_gpu), "num_gpus": int(first.is_gpu), "max_retries": 0}
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        return ray.remote(**needs, scheduling_strategy=strategy)(function).remote(*arguments)

    names = ["cuda:0" if first.is_gpu else "cpu"] * count
    if first.is_gpu:
        own, visible = str(ray.get(start(lambda: ray.get_gpu_ids(), 0))[0]), os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None and own not in visible.split(","):
            raise InputError(f"Ray gave this process GPU {own}, which CUDA_VISIBLE_DEVICES hides. Unset that.")
        names[0] = f"cuda:{own if visible is None else visible.split(',').index(own)}"
    cores, sharers = (
        {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()},
        Counter(node_of.values()),
    )
    threads = [max(1, int(cores[node_of[bundle]] // sharers[node_of[bundle]])) for bundle in by_rank]
    with socket.create_server((host, 0)) as listener:
        tokens, place = [secrets.token_bytes(_TOKEN_BYTES) for _ in by_rank[1:]], listener.getsockname()[:2]
        tasks = [start(_be_a_rank, *own, place, os.getcwd()) for own in zip(by_rank[1:], tokens, strict=True)]  # noqa: PTH109
        return Placement(host, list(map(Post, names, threads)), _accept(listener, tokens, tasks))


def _accept(listener: socket.socket, tokens: list[bytes], tasks: list[Any]) -> list[Connection]:
    """A rank proves itself by the token that Ray gave it."""
    import ray

    known: dict[bytes, Connection] = {}
    listener.settimeout(0.2)
    deadline_s = time.monotonic() + _STARTING_S
    while len(known) < len(tokens):
        try:
            ray.get(ray.wait(tasks, timeout=0)[0])
        except ray.exceptions.RayError as error:
            raise InputError(f"--ray-address: a worker could not start. Is testbed on every node? {error}") from None
        if time.monotonic() > deadline_s:
            raise InputError(f"--ray-address: a worker has not reached {listener.getsockname()[0]} in {_STARTING_S} s.")
        with suppress(OSError), listener.accept()[0] as peer:
            peer.settimeout(_SILENCE_S)
            if (token := peer.recv(_TOKEN_BYTES, socket.MSG_WAITALL)) in tokens:
                known[token] = _watched(peer)
    return [known[token] for token in tokens]


def _be_a_rank(token: bytes, place: tuple[str, int], folder: str) -> None:
    from testbed.real.parallel.rank import Rank

    # Relative paths then mean the same on a node that shares our files.
    with suppress(OSError):
        os.chdir(folder)
    engine = socket.create_connection(place, _STARTING_S)
    engine.sendall(token)
    host = engine.getsockname()[0]
    Rank(_watched(engine), host).run()


def _watched(peer: socket.socket) -> Connection:
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        options = {socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_USER_TIMEOUT: 1000 * _SILENCE_S}
        for option, value in options.items():
            peer.setsockopt(socket.IPPROTO_TCP, option, value)
    return Connection(peer.detach())
