"""Makes SIGTERM and SIGHUP act as Ctrl-C, so that every command stores and cleans up what it would then."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# `timeout` and a closing terminal each signal twice, and the second signal must not cut the clean-up short.
_REPEAT_WINDOW_S = 5


@contextmanager
def termination_as_ctrl_c() -> Iterator[None]:
    """Hands both signals to whatever handles Ctrl-C at that moment. One that is ignored, as by `nohup`, stays so."""
    last_signal_s = -math.inf
    # A shell starts its background jobs with SIGINT ignored.
    ignores_ctrl_c = signal.getsignal(signal.SIGINT) == signal.SIG_IGN

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal last_signal_s
        if time.monotonic() - last_signal_s < _REPEAT_WINDOW_S:
            return
        last_signal_s = time.monotonic()
        handler = signal.getsignal(signal.SIGINT)
        # A library's handler, such as Dash's, passes the signal on to the one before it, which would ignore it.
        if not callable(handler) or (ignores_ctrl_c and not handler.__module__.startswith("testbed.")):
            raise KeyboardInterrupt
        handler(signal.SIGINT, frame)

    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
