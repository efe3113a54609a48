"""What runs beside an engine, in a peer's environment too. So it imports only the standard library."""

import os
import time
from collections.abc import Callable
from typing import Any, TextIO


def stream_for_answers() -> TextIO:
    """Standard output, which `harness.Helper` reads. Whatever an engine prints goes to standard error from now on."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return answers


def pause(seconds: float) -> None:
    """Even a sleep of no time would give up the core."""
    if seconds:
        time.sleep(seconds)


def timed(function: Callable[..., Any], spent_ns: list[int]) -> Callable[..., Any]:
    """Each call adds its time to the last of `spent_ns`."""

    def call(*arguments: Any) -> Any:
        began_ns = time.perf_counter_ns()
        result = function(*arguments)
        spent_ns[-1] += time.perf_counter_ns() - began_ns
        return result

    return call
