"""Connectors that keep entries until they need the room: in this process's memory, or in a folder that others share."""

import os
import re
import tempfile
import time
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from testbed.errors import InputError
from testbed.policy.request import Request
from testbed.real.connectors.base import Connector, ReadEntries

# An entry, or one that is being written. Nothing else in the folder is ever touched.
_ENTRY_FILE = re.compile(r"[0-9a-f]{64}\.kv(\.\w+\.part)?")
# A full folder is emptied to this share, so that it is not listed for every request.
_LOW_WATERMARK = 0.9


class _EntryFile(NamedTuple):
    """A file in a store's folder. These sort from the oldest to the newest."""

    modified_ns: int
    size_bytes: int
    path: Path


class _Store(Connector):
    """An LRU store. As in the simulator, the least recently offered go first, and of one request the last blocks."""

    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries

    def offer(self, request: Request, names: Sequence[bytes], read_entries: ReadEntries) -> None:
        last_to_first = range(min(len(names), self._max_entries))[::-1]
        missing = [position for position in last_to_first if not self._touch(names[position])]
        if missing:
            for position, entry in zip(missing, read_entries(missing), strict=True):
                self._put(names[position], entry)
            # Adding them has upset the order.
            for position in last_to_first:
                self._touch(names[position])
        self._evict()

    def forget(self, request: Request) -> None:
        """Does nothing, since no entry belongs to one request."""

    @abstractmethod
    def _touch(self, name: bytes) -> bool:
        """Makes an entry the newest. Returns False if it is not there."""

    @abstractmethod
    def _put(self, name: bytes, entry: bytes) -> None: ...

    @abstractmethod
    def _evict(self) -> None: ...


class HostStore(_Store):
    """Entries in this process's memory."""

    def __init__(self, max_entries: int) -> None:
        super().__init__(max_entries)
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    def find(self, request: Request, name: bytes) -> bytes | None:
        return self._entries.get(name)

    def discard(self, name: bytes) -> None:
        del self._entries[name]

    def clear(self) -> None:
        self._entries.clear()

    def _touch(self, name: bytes) -> bool:
        if name not in self._entries:
            return False
        self._entries.move_to_end(name)
        return True

    def _put(self, name: bytes, entry: bytes) -> None:
        self._entries[name] = entry

    def _evict(self) -> None:
        while len(self._entries) > self._max_entries:
            self._entries.popitem(last=False)


class FolderStore(_Store):
    """A file for each entry. An engine sees the others' writes only when it lists the folder, so that may overshoot."""

    def __init__(self, folder: Path, max_bytes: int, entry_bytes: int) -> None:
        super().__init__(max_bytes // entry_bytes)
        self._folder = folder
        self._max_bytes = max_bytes
        self._entry_bytes = entry_bytes
        # What may be written before the folder is listed again.
        self._free_bytes = -1

    def find(self, request: Request, name: bytes) -> bytes | None:
        # Without waiting, in case it is no plain file.
        with suppress(OSError), os.fdopen(os.open(self._path(name), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(self._entry_bytes + 1)
        return None

    def discard(self, name: bytes) -> None:
        with suppress(OSError):
            self._path(name).unlink()

    def clear(self) -> None:
        """Does nothing, since other engines share the folder."""

    def _path(self, name: bytes) -> Path:
        return self._folder / f"{name.hex()}.kv"

    def _touch(self, name: bytes) -> bool:
        # The kernel's coarser clock would give a whole request one time.
        now_ns = time.time_ns()
        try:
            os.utime(self._path(name), ns=(now_ns, now_ns))
        except OSError:
            return False
        return True

    def _put(self, name: bytes, entry: bytes) -> None:
        path = self._path(name)
        self._free_bytes -= len(entry)
        with (
            suppress(OSError),
            tempfile.NamedTemporaryFile("wb", 0, prefix=f"{path.name}.", suffix=".part", dir=self._folder) as file,
        ):
            file.write(entry)
            os.link(file.name, path)

    def _evict(self) -> None:
        if self._free_bytes >= 0:
            return
        files = self._list_files()
        used_bytes = sum(file.size_bytes for file in files)
        if used_bytes > self._max_bytes:
            for file in sorted(files):
                with suppress(OSError):
                    file.path.unlink()
                used_bytes -= file.size_bytes
                if used_bytes <= _LOW_WATERMARK * self._max_bytes:
                    break
        # It looks again before the folder can be full, since others write too.
        self._free_bytes = int(min(self._max_bytes - used_bytes, (1 - _LOW_WATERMARK) * self._max_bytes))

    def _list_files(self) -> list[_EntryFile]:
        files = []
        with suppress(OSError):
            for path in self._folder.iterdir():
                if not _ENTRY_FILE.fullmatch(path.name):
                    continue
                # Another engine may have removed it meanwhile.
                with suppress(OSError):
                    status = path.stat()
                    files.append(_EntryFile(status.st_mtime_ns, status.st_size, path))
        return files


def usable_folder(name: str) -> Path:
    """Creates the folder if need be, and checks that it can be written. Raises `InputError`."""
    try:
        folder = Path(name).absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder):
            return folder
    except (OSError, ValueError) as error:
        raise InputError(f"--kv-tier-dir {name}: it is no folder that can be written ({error}).") from None
