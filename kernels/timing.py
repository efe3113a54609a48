"""Times short pieces of work on a device, for `choosing.py`."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import median

import torch

from testbed.kernels.capturing import CudaCapture, Work

# Runs some work several times, and returns the seconds that one call took.
Timer = Callable[[], float]

_ROUNDS = 5
# A round repeats short work for about this long, so that the wait at its end counts for little.
_ROUND_S = 0.004
_MAX_CALLS_PER_ROUND = 50
_CALLS_PER_GRAPH = 10


def timer(work: Work, device: torch.device, in_graph: bool = False) -> Timer:
    """Runs `work` to warm it up, and returns its timer. With `in_graph`, a GPU replays it from a CUDA graph."""
    work()
    calls_per_run = 1
    if in_graph and device.type == "cuda":
        work = _captured(work, device)
        calls_per_run = _CALLS_PER_GRAPH
    runs = round(_ROUND_S / time_s(work, 1, device))
    runs = max(1, min(_MAX_CALLS_PER_ROUND, runs))
    measure_s = partial(time_s, work, runs, device)
    return lambda: measure_s() / (runs * calls_per_run)


def time_in_turns(timers: Mapping[str, Sequence[Timer]]) -> dict[str, list[float]]:
    """Returns each timer's median. They take turns, so that a change in the clock or the load meets all alike."""
    rounds = [{name: [measure() for measure in own] for name, own in timers.items()} for _ in range(_ROUNDS)]
    return {name: list(map(median, zip(*(times_s[name] for times_s in rounds), strict=True))) for name in timers}


def time_s(work: Work, runs: int, device: torch.device) -> float:
    """Returns the seconds that so many runs of `work` take together."""
    _synchronize(device)
    start_s = time.perf_counter()
    for _ in range(runs):
        work()
    _synchronize(device)
    return time.perf_counter() - start_s


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _captured(work: Work, device: torch.device) -> Work:
    """Returns a function that replays several calls of `work`."""

    def repeat() -> None:
        for _ in range(_CALLS_PER_GRAPH):
            work()

    _run_without_waits(work)
    (replay,) = CudaCapture(device)([repeat])
    # The first replay also uploads the graph.
    replay()
    return partial(_replay, replay, work)


def _replay(replay: Work, captured: Work) -> None:
    """Replays a graph. `captured` is passed only to keep alive the tensors that the graph reads."""
    replay()


def _run_without_waits(work: Work) -> None:
    """Runs `work`, and raises if it waits for the GPU. In a capture that would fail with a less clear error."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
