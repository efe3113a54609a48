"""Runs independent simulations on all local cores."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# Applies a function to each of some items, lazily and in order.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterator[Any]]
# Fewer simulations than this take less time than starting workers.
_WORTH_WORKERS = 40


@contextmanager
def all_cores(simulations: int) -> Iterator[Mapper]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if cores == 1 or simulations < _WORTH_WORKERS:
        yield map
        return
    # Workers leave Ctrl-C to the parent, which ends them.
    with multiprocessing.get_context("spawn").Pool(cores, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        yield lambda function, items: pool.imap(function, items, chunksize=2)
