"""Runs a command, and stops it with all its children once standard input closes.

That happens however the process that started this one ends, even by SIGKILL. It imports nothing of testbed.
"""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

_GRACE_S = 20
_POLL_S = 0.05


def _has_ended(child: subprocess.Popen[bytes]) -> bool:
    """Checks the child without reaping it, so that its id still names its own process group and no other."""
    return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def main(command: list[str]) -> int:
    """Returns the command's exit status, as a shell would give it."""
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]}: {error.strerror}")
        return 127
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while not (_has_ended(child) or select.select([sys.stdin], [], [], _POLL_S)[0]):
            pass
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal_number)
        deadline_s = time.monotonic() + _GRACE_S
        while not _has_ended(child) and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
