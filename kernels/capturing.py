"""Records work as CUDA graphs, which launch all of its kernels at once."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

import torch

Work = Callable[[], object]
# Takes functions that have never run, and returns for each a function that replays it.
Capture = Callable[[Sequence[Work]], list[Work]]

# In torch 2.11 the allocators go on pointing to a graph whose capture was invalidated, so it must never be freed.
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []


class CudaCapture:
    """A `Capture` on a stream of its own, which other threads' calls to CUDA neither enter nor invalidate.

    Its graphs share one memory pool. They may replay in any order, since each must copy its results to fixed buffers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _capture_stream(device)
        self._scratch = torch.zeros(1, device=device)
        # A pool is closed with its last graph, so this one keeps it open while others are dropped.
        self._first_graph: torch.cuda.CUDAGraph | None = None

    # The state that torch's generator keeps for graphs may be an inference tensor, which each capture writes to.
    @torch.inference_mode()
    def __call__(self, works: Sequence[Work]) -> list[Work]:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            try:
                # A first run compiles kernels and sets up libraries, which a capture does not allow.
                for work in works:
                    work()
            finally:
                torch.cuda.synchronize(self._device)
            # During a capture the allocator cannot take back memory that it has cached.
            torch.cuda.empty_cache()
            # Freeing any graph makes torch free its stream's cuBLAS workspace, which the other graphs go on writing to.
            # Without one, the capture allocates it in the pool, whose memory lasts as long as they do.
            torch._C._cuda_clearCublasWorkspaces()
            with _without_garbage_collection():
                if not self._first_graph:
                    self._open_pool()
                replays: list[Work] = [self._capture(work).replay for work in works]
        torch.cuda.synchronize(self._device)
        return replays

    def _open_pool(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._scratch.zero_()
        graph.capture_end()
        self._first_graph = graph

    def _capture(self, work: Work) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would wait for the device and empty the allocator's cache for each of some 2,000 graphs.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            # The first error names the cause.
            with suppress(RuntimeError):
                self._end_capture(graph)
            raise
        self._end_capture(graph)
        return graph

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        """Ends a capture. If CUDA has invalidated it, this leaves torch fit for eager steps and further captures."""
        try:
            graph.capture_end()
        except RuntimeError:
            _invalidated_graphs.append(graph)
            # Releases after 2.11 have done this already, and then raise.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            # torch's random generator refuses to run until some capture has ended well.
            self._open_pool()
            raise


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns one stream for all captures, since the allocator reuses memory only within a stream."""
    return torch.cuda.Stream(device)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Holds off the collector, which could free an old engine's graphs and so invalidate the capture under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
