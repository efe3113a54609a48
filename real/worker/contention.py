"""Computes with fewer threads while other processes take the cores, and with all of them once the cores are free.

A short step has hundreds of barriers. At each, all threads wait for any that has lost its core, which gets it back
only milliseconds later. Fewer threads that keep their cores are then several times faster.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from testbed.config.settings import Settings
from testbed.real.models.decoder import Model
from testbed.real.worker.threads import using_threads

# Several of the scheduler's time slices.
_MIN_WINDOW_S = 0.05
# Reading a thread's wait takes some 20 microseconds, so with many threads the windows are longer.
_WINDOW_PER_THREAD_S = 0.004
# The share of the time for which a thread waits if a busy process has the same core.
_WAIT_ON_A_SHARED_CORE = 0.5
# With fewer threads waiting than this on average, dropping one would cost more than it saves.
_MAX_WAITING_THREADS = 0.4
# For how long dropped threads are not tried again. That doubles for as long as the cores stay taken.
_MIN_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 1.0
# A step that tried them in vain could take a second, so a short run of nearly empty barriers does.
_TRIAL_S = 0.015
# torch gives a thread no fewer values than this.
_VALUES_PER_THREAD = 32_768
# With so many tokens a thread, barriers are rare and a thread that is held up just takes fewer blocks of tokens.
_LONG_STEP_TOKENS_PER_THREAD = 128


def run_queue_waits_s() -> dict[str, float]:
    """Returns how long each thread of this process has waited for a core, by its id. Only Linux says."""
    waits_s = {}
    for task in Path("/proc/self/task").glob("*"):
        # A thread may end meanwhile.
        with suppress(OSError):
            _, wait_ns, _ = (task / "schedstat").read_bytes().split()
            waits_s[task.name] = int(wait_ns) / 1e9
    return waits_s


class ThreadController:
    """Sets each step's threads, from how long the process's threads waited for a core in the steps before it."""

    def __init__(
        self,
        max_threads: int,
        may_drop: Callable[[int], bool] | None,
        read_waits_s: Callable[[], dict[str, float]] = run_queue_waits_s,
        clock_s: Callable[[], float] = time.monotonic,
    ) -> None:
        """`may_drop` says whether a pass over so many tokens may have fewer threads. Without it, none may."""
        self.max_threads = max_threads
        self.num_threads = max_threads
        self._may_drop = may_drop
        self._adapts = may_drop is not None and max_threads > 1
        self._read_waits_s = read_waits_s
        self._clock_s = clock_s
        self._waits_s: dict[str, float] = {}
        self._window_began_s = -math.inf
        self._step_ended_s = -math.inf
        self._next_trial_s = -math.inf
        self._backoff_s = _MIN_BACKOFF_S

    @contextmanager
    def step(self) -> Iterator[None]:
        """Runs a step with `num_threads`, and then adapts that number."""
        if self._adapts and self._clock_s() - self._step_ended_s > _MIN_WINDOW_S:
            # An idle engine waits for no core, however busy they are.
            self._begin_window()
        with using_threads(self.num_threads):
            yield
        if self._adapts:
            self._step_ended_s = self._clock_s()
            window_s = max(_MIN_WINDOW_S, _WINDOW_PER_THREAD_S * len(self._waits_s))
            if self._step_ended_s - self._window_began_s >= window_s:
                self._adapt(self._end_window())
                self._step_ended_s = self._clock_s()

    def threads_for(self, tokens: int) -> int:
        """Returns the threads for a forward pass over so many tokens."""
        is_short = tokens < _LONG_STEP_TOKENS_PER_THREAD * self.max_threads
        if is_short and self._may_drop and self._may_drop(tokens):
            return self.num_threads
        return self.max_threads

    def _begin_window(self) -> None:
        self._waits_s = self._read_waits_s()
        self._window_began_s = self._clock_s()

    def _end_window(self) -> int:
        """Returns how many cores others took from this process in the window, and begins the next."""
        before_s = self._waits_s
        began_s = self._window_began_s
        self._begin_window()
        waited_s = sum(wait_s - before_s.get(thread, 0) for thread, wait_s in self._waits_s.items())
        waiting_threads = waited_s / (self._window_began_s - began_s)
        if waiting_threads <= _MAX_WAITING_THREADS:
            return 0
        return round(waiting_threads / _WAIT_ON_A_SHARED_CORE)

    def _adapt(self, cores_taken: int) -> None:
        if cores_taken:
            self.num_threads = max(1, self.num_threads - cores_taken)
            self._back_off()
        elif self.num_threads == self.max_threads:
            self._backoff_s = _MIN_BACKOFF_S
        elif self._clock_s() >= self._next_trial_s:
            self.num_threads = max(self.num_threads, self._count_free_cores())
            self._back_off()

    def _back_off(self) -> None:
        self._next_trial_s = self._clock_s() + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s, _MAX_BACKOFF_S)

    def _count_free_cores(self) -> int:
        """Keeps all threads busy for a moment, and returns how many had a core to themselves."""
        values = torch.empty(self.max_threads * _VALUES_PER_THREAD)
        with using_threads(self.max_threads):
            while self._clock_s() - self._window_began_s < _TRIAL_S:
                values.fill_(1)
        return self.max_threads - self._end_window()


def controller_for(model: Model, settings: Settings, max_threads: int) -> ThreadController:
    """Returns a controller that drops threads only where no result depends on their number.

    That holds for our kernels. torch's matrix products, which adapters use too, may add in another order.
    """
    if model.ops.NAME != "cpu" or settings.lora_modules:
        return ThreadController(max_threads, None)
    # It imports Numba, which an engine with other kernels does without.
    from testbed.kernels.cpu.matrices import is_faster_in_torch

    return ThreadController(max_threads, lambda tokens: not is_faster_in_torch(tokens, model.dtype))
