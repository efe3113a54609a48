"""How many threads the engine may compute with on a CPU. Numba's kernels take their number from torch's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import loky
import torch

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.real.worker.device import Device

_JOB_LIMIT_VARIABLE = "LOKY_MAX_CPU_COUNT"


def usable_cores() -> int:
    """Returns the cores that CPU affinity, a container's quota (cgroup v1 or v2) and Numba's own limit allow."""
    # That variable limits a search's jobs, and says nothing of one engine's threads.
    job_limit = os.environ.pop(_JOB_LIMIT_VARIABLE, None)
    try:
        cores = loky.cpu_count()
    finally:
        if job_limit is not None:
            os.environ[_JOB_LIMIT_VARIABLE] = job_limit
    numba_limit = os.environ.get("NUMBA_NUM_THREADS", "")
    if numba_limit.isdecimal():
        return max(1, min(cores, int(numba_limit)))
    return cores


def thread_budget(settings: Settings, device: Device, num_workers: int) -> int:
    """Returns the threads that so many workers on this machine have between them. Raises `InputError`."""
    cores = usable_cores()
    asked = settings.num_threads
    if asked is None:
        # torch's own number follows OMP_NUM_THREADS, but no quota.
        return min(torch.get_num_threads(), cores)
    if device.is_gpu:
        raise InputError(
            f"--num-threads is for an engine on a CPU, and this one is on the {device.name}. Leave it out."
        )
    if settings.distributed_executor_backend == "ray":
        raise InputError(
            "--num-threads: on Ray, workers share the CPUs that their node was started with. Leave it out."
        )
    if asked > cores:
        raise InputError(
            f"--num-threads {asked}: CPU affinity, the container's quota and NUMBA_NUM_THREADS allow this process "
            f"{cores}. Give at most that."
        )
    if asked < num_workers:
        raise InputError(
            f"--num-threads {asked} counts the threads of all ranks and replicas, and there are {num_workers} of "
            "those. Give at least one for each, or leave it out."
        )
    return asked


@contextmanager
def using_threads(num_threads: int) -> Iterator[None]:
    """Computes with so many threads meanwhile, and then gives the caller's torch back those that it had."""
    before = torch.get_num_threads()
    if num_threads == before:
        yield
        return
    torch.set_num_threads(num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
