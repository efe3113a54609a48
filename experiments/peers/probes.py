"""Timing helpers that also run in a peer's environment, and so import only the standard library."""

import os
import time
from collections.abc import Callable
from typing import Any, TextIO


def stream_for_answers() -> TextIO:
    """Returns standard output, which `harness.PeerProcess` reads, and sends what an engine prints to standard error."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return answers


def pause(seconds: float) -> None:
    """Sleeps, unless `seconds` is 0: even that would give up the core."""
    if seconds:
        time.sleep(seconds)


def timed(function: Callable[..., Any], spent_ns: list[int]) -> Callable[..., Any]:
    """Wraps a function so that each call adds its time to the last entry of `spent_ns`."""

    def call(*arguments: Any) -> Any:
        began_ns = time.perf_counter_ns()
        result = function(*arguments)
        spent_ns[-1] += time.perf_counter_ns() - began_ns
        return result

    return call
