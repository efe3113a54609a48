"""Temporary folders that are removed even if this process is killed."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = "testbed-"
_SUFFIX = ".scratch"
# Its input closes when this process ends. An engine may still be writing then, hence the second try.
_REMOVE_AT_EOF = 'read _; rm -rf -- "$0" || { sleep 2; rm -rf -- "$0"; }'


@contextmanager
def scratch_folder(purpose: str, parent: Path | None = None) -> Iterator[Path]:
    """Makes a private folder, and removes it at the end.

    If this process is killed, a watcher removes it. If the watcher is killed too, the next call does.
    """
    parent = parent or Path(tempfile.gettempdir())
    _remove_abandoned(parent)
    with ExitStack() as stack:
        # It gets the name that others look for only once it is locked.
        unlocked = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{purpose}-", dir=parent))
        stack.enter_context(_locked(unlocked))
        folder = unlocked.rename(f"{unlocked}{_SUFFIX}")
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE_AT_EOF, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stack.enter_context(watcher)
        stack.callback(watcher.kill)
        yield folder


def _remove_abandoned(parent: Path) -> None:
    """Removes the scratch folders that no living process has locked."""
    for folder in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError), _locked(folder):
            shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds a lock that ends with this process. Raises `BlockingIOError` if it is taken."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
