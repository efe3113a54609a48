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

_PLACEMENT_TIMEOUT_S = 20
_START_TIMEOUT_S = 300
_TOKEN_BYTES = 32
# A machine that stays silent for this long is taken to be lost.
_SILENCE_TIMEOUT_S = 6


class RankResources(NamedTuple):
    """The device and the CPU threads that one rank uses."""

    device: str
    threads: int


class Placement(NamedTuple):
    """Ranks that have been started."""

    # Where the others reach this machine.
    host: str
    # By rank.
    resources: list[RankResources]
    # From rank 1 on.
    connections: list[Connection]


def place_here(num_ranks: int, first_device: Device, num_threads: int, stack: ExitStack) -> Placement:
    """Starts the ranks on this machine, with GPUs in order from `first_device`. Raises `InputError`.

    They get equal shares of `num_threads`, since all wait for the slowest.
    """
    devices = ["cpu"] * num_ranks
    if first_device.is_gpu:
        first_gpu = first_device.torch_device.index or 0
        num_gpus = torch.cuda.device_count()
        if first_gpu + num_ranks > num_gpus:
            raise InputError(
                f"This layout needs {num_ranks} GPUs from cuda:{first_gpu} on, and torch sees {num_gpus} in all. "
                "Lower --tensor-parallel-size or --pipeline-parallel-size, or give --ray-address."
            )
        devices = [f"cuda:{first_gpu + rank}" for rank in range(num_ranks)]
    threads = max(1, num_threads // num_ranks)
    connections = [_start_process(stack) for _ in range(num_ranks - 1)]
    return Placement(LOOPBACK, [RankResources(device, threads) for device in devices], connections)


def _start_process(stack: ExitStack) -> Connection:
    parent_end, child_end = socket.socketpair()
    connection = Connection(parent_end.detach())
    with child_end:
        command = [*python_command("testbed.real.parallel.rank"), str(child_end.fileno())]
        # In a new session, so that Ctrl-C does not reach it while a server drains.
        process = subprocess.Popen(
            command, stdout=2, pass_fds=[child_end.fileno()], env=python_environment(), start_new_session=True
        )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return connection


def place_on_ray(address: str, num_ranks: int, first_device: Device, stack: ExitStack) -> Placement:
    """Starts the ranks as Ray tasks, with neighbours on one node. Raises `InputError`.

    Rank 0 stays in this process, and its device is reserved on this machine too.
    """
    stack.enter_context(attached(address))
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    is_gpu = first_device.is_gpu
    host = ray.util.get_node_ip_address()
    group = _reserve_bundles(address, host, num_ranks, "GPU" if is_gpu else "CPU", stack)
    node_by_bundle = ray.util.placement_group_table(group)["bundles_to_node_id"]
    # Those on this node come first.
    bundles = sorted(range(num_ranks), key=lambda i: (node_by_bundle[i] != node_by_bundle[0], node_by_bundle[i]))

    def start_task(function: Any, bundle: int, *arguments: Any) -> Any:
        needs = {"num_cpus": int(not is_gpu), "num_gpus": int(is_gpu), "max_retries": 0}
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        return ray.remote(**needs, scheduling_strategy=strategy)(function).remote(*arguments)

    devices = ["cpu"] * num_ranks
    if is_gpu:
        # A task sees only the GPU of its bundle. This process is no task, so one finds out which is rank 0's.
        gpu_ids = ray.get(start_task(lambda: ray.get_gpu_ids(), 0))
        devices = [_visible_device(str(gpu_ids[0]))] + ["cuda:0"] * (num_ranks - 1)
    threads = _threads_by_rank([node_by_bundle[bundle] for bundle in bundles])
    with socket.create_server((host, 0)) as listener:
        engine_address = listener.getsockname()[:2]
        folder = os.getcwd()  # noqa: PTH109
        tokens = [secrets.token_bytes(_TOKEN_BYTES) for _ in bundles[1:]]
        tasks = [
            start_task(_run_rank, bundle, token, engine_address, folder)
            for bundle, token in zip(bundles[1:], tokens, strict=True)
        ]
        return Placement(host, list(map(RankResources, devices, threads)), _accept_ranks(listener, tokens, tasks))


def _reserve_bundles(address: str, host: str, count: int, resource: str, stack: ExitStack) -> Any:
    """Returns a placement group with one device in each bundle, and the first on this machine."""
    import ray

    bundles = [{resource: 1.0} for _ in range(count)]
    bundles[0][f"node:{host}"] = 0.001
    group = ray.util.placement_group(bundles, strategy="PACK")

    def release() -> None:
        if ray.is_initialized():
            ray.util.remove_placement_group(group)

    stack.callback(release)
    if not group.wait(_PLACEMENT_TIMEOUT_S):
        raise InputError(f"--ray-address {address}: it has no {count} free {resource}s with one on this machine.")
    return group


def _visible_device(gpu_id: str) -> str:
    """Returns torch's name in this process for the GPU that Ray gave it. Raises `InputError`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return f"cuda:{gpu_id}"
    visible_ids = visible.split(",")
    if gpu_id not in visible_ids:
        raise InputError(f"Ray gave this process GPU {gpu_id}, which CUDA_VISIBLE_DEVICES hides. Unset that.")
    return f"cuda:{visible_ids.index(gpu_id)}"


def _threads_by_rank(node_by_rank: list[str]) -> list[int]:
    """Shares each node's cores among its ranks."""
    import ray

    cores = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
    num_ranks = Counter(node_by_rank)
    return [max(1, int(cores[node] // num_ranks[node])) for node in node_by_rank]


def _accept_ranks(listener: socket.socket, tokens: list[bytes], tasks: list[Any]) -> list[Connection]:
    """Waits for every rank to connect, and to prove itself by the token that it got through Ray."""
    import ray

    connections: dict[bytes, Connection] = {}
    listener.settimeout(0.2)
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    while len(connections) < len(tokens):
        try:
            ended_tasks, _ = ray.wait(tasks, timeout=0)
            ray.get(ended_tasks)
        except ray.exceptions.RayError as error:
            raise InputError(f"--ray-address: a worker could not start. Is testbed on every node? {error}") from None
        if time.monotonic() > deadline_s:
            host = listener.getsockname()[0]
            raise InputError(f"--ray-address: a worker has not reached {host} in {_START_TIMEOUT_S} s.")
        with suppress(OSError), listener.accept()[0] as peer:
            peer.settimeout(_SILENCE_TIMEOUT_S)
            token = peer.recv(_TOKEN_BYTES, socket.MSG_WAITALL)
            if token in tokens:
                connections[token] = _with_keepalive(peer)
    return [connections[token] for token in tokens]


def _run_rank(token: bytes, engine_address: tuple[str, int], folder: str) -> None:
    """Connects to the engine and runs its commands. This is a rank's Ray task."""
    from testbed.real.parallel.rank import Rank

    # Relative paths then mean the same on a node that shares our files.
    with suppress(OSError):
        os.chdir(folder)
    engine = socket.create_connection(engine_address, _START_TIMEOUT_S)
    engine.sendall(token)
    host = engine.getsockname()[0]
    Rank(_with_keepalive(engine), host).run()


def _with_keepalive(peer: socket.socket) -> Connection:
    """Turns a socket into a connection that breaks when the other machine goes silent."""
    peer.settimeout(None)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_TIMEOUT_S)
    return Connection(peer.detach())
