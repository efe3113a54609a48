"""Runs independent jobs in this process, on all local cores, or on a Ray cluster that is already up."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import contextmanager
from typing import Any, Protocol

from testbed.errors import InputError, WorkerError
from testbed.ray_cluster import attached

# A job whose worker is lost is run again, this many times at most.
MAX_JOB_RETRIES = 5
_PARENT_POLL_S = 0.5


class Workers(Protocol):
    """Applies a function to items, perhaps to several at once."""

    def as_done(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Yields each item's index and the function's result for it, in the order in which they are ready."""

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """Yields the results in the items' order, each as soon as it and all before it are ready."""
        ready = {}
        next_index = 0
        for index, result in self.as_done(function, items):
            ready[index] = result
            while next_index in ready:
                yield ready.pop(next_index)
                next_index += 1


class InProcessWorkers(Workers):
    """Runs one job after another in this process."""

    def as_done(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        return enumerate(map(function, items))


class _LocalWorkers(Workers):
    """Runs jobs in a pool of processes on this machine."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.executor = self._new_executor()

    def as_done(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Retries all unfinished jobs in a new pool if a lost worker breaks the old one. Raises `WorkerError`."""
        if len(items) == 1:
            yield from InProcessWorkers().as_done(function, items)
            return
        unfinished = dict(enumerate(items))
        losses_in_a_row = 0
        while unfinished:
            try:
                futures = {self.executor.submit(function, item): index for index, item in unfinished.items()}
                for future in as_completed(futures):
                    result = future.result()
                    index = futures.pop(future)
                    del unfinished[index]
                    losses_in_a_row = 0
                    yield index, result
            except BrokenExecutor as error:
                losses_in_a_row += 1
                if losses_in_a_row > MAX_JOB_RETRIES:
                    raise WorkerError(
                        f"A worker process was lost {losses_in_a_row} times in a row, perhaps for lack of memory. "
                        "Lower --num-prompts, or set LOKY_MAX_CPU_COUNT=1 to run one job at a time."
                    ) from error
                self.executor.shutdown(kill_workers=True)
                self.executor = self._new_executor()

    def _new_executor(self) -> Any:
        import loky

        # Unlike the standard library's, these workers do not run the caller's script again. They leave
        # Ctrl-C to us, and end by themselves if we are killed.
        return loky.ProcessPoolExecutor(self._count, timeout=30, initializer=_start_worker, initargs=(os.getpid(),))


class _RayWorkers(Workers):
    """Runs jobs as tasks of the Ray cluster that this process is attached to."""

    def as_done(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        import ray

        task = ray.remote(max_retries=MAX_JOB_RETRIES)(_in_folder)
        pending = {task.remote(os.getcwd(), function, item): index for index, item in enumerate(items)}  # noqa: PTH109
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                yield pending.pop(done), ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise InputError(f"--ray-address: the cluster could not run a job: {error}") from error


def _start_worker(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # What a policy prints must not end up among a command's results.
    os.dup2(2, 1)
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Ends this worker once its parent is killed. It could otherwise wait for ever, and keep semaphores in /dev/shm."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_S)
    os._exit(1)


def _in_folder(folder: str, function: Callable[[Any], Any], item: Any) -> Any:
    """Runs a job in the caller's folder, so that relative paths mean the same on a node that shares its files."""
    if os.path.isdir(folder):  # noqa: PTH112
        os.chdir(folder)
    return function(item)


@contextmanager
def workers(jobs_at_once: int, ray_address: str | None = None) -> Iterator[Workers]:
    """Yields workers for `jobs_at_once` jobs. One job and no cluster starts nothing. Raises `InputError`."""
    if ray_address:
        with attached(ray_address):
            yield _RayWorkers()
        return
    pool = _start_local_workers(jobs_at_once)
    if pool is None:
        yield InProcessWorkers()
        return
    try:
        yield pool
        pool.executor.shutdown()
    finally:
        pool.executor.shutdown(kill_workers=True)


def _start_local_workers(jobs_at_once: int) -> _LocalWorkers | None:
    """Starts a pool of processes. Returns None if the jobs should run in this process."""
    if jobs_at_once <= 1:
        return None
    import loky

    count = min(jobs_at_once, loky.cpu_count())
    if count <= 1:
        return None
    try:
        return _LocalWorkers(count)
    except OSError:
        # A pool needs semaphores, which a full /dev/shm or a limit on file sizes denies.
        return None
