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

from testbed.errors import InputError
from testbed.policy.request import Request
from testbed.real.connectors.base import Connector, Save

# An entry, or one that is being written. Nothing else in the folder is ever touched.
_OURS = re.compile(r"[0-9a-f]{64}\.kv(\.\w+\.part)?")
# A full folder is emptied to this share, so that it is not listed for every request.
_LOW_WATER = 0.9


class _Store(Connector):
    """As in the simulator, the least recently offered go first, and of one request the last blocks."""

    def __init__(self, room: int) -> None:
        """`room` counts entries."""
        self._room = room

    def offer(self, request: Request, names: Sequence[bytes], save: Save) -> None:
        backwards = range(min(len(names), self._room))[::-1]
        missing = [at for at in backwards if not self._touch(names[at])]
        for at, entry in zip(missing, save(missing) if missing else (), strict=True):
            self._put(names[at], entry)
        for at in backwards if missing else ():
            self._touch(names[at])
        self._make_room()

    def forget(self, request: Request) -> None:
        """It holds nothing for one request."""

    @abstractmethod
    def _touch(self, name: bytes) -> bool:
        """Makes it the newest, if it is there."""

    @abstractmethod
    def _put(self, name: bytes, entry: bytes) -> None: ...

    @abstractmethod
    def _make_room(self) -> None: ...


class HostStore(_Store):
    def __init__(self, room: int) -> None:
        super().__init__(room)
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()

    def find(self, request: Request, name: bytes) -> bytes | None:
        return self._entries.get(name)

    def discard(self, name: bytes) -> None:
        del self._entries[name]

    def clear(self) -> None:
        self._entries.clear()

    def _touch(self, name: bytes) -> bool:
        if is_there := name in self._entries:
            self._entries.move_to_end(name)
        return is_there

    def _put(self, name: bytes, entry: bytes) -> None:
        self._entries[name] = entry

    def _make_room(self) -> None:
        while len(self._entries) > self._room:
            self._entries.popitem(last=False)


class FolderStore(_Store):
    """A file for each entry. An engine sees the others' writes only when it lists the folder, so that may overshoot."""

    def __init__(self, folder: Path, room_bytes: int, entry_bytes: int) -> None:
        super().__init__(room_bytes // entry_bytes)
        self._folder, self._room_bytes, self._entry_bytes = folder, room_bytes, entry_bytes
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
        """It is not this engine's alone."""

    def _path(self, name: bytes) -> Path:
        return self._folder / f"{name.hex()}.kv"

    def _touch(self, name: bytes) -> bool:
        try:
            # The kernel's own clock would give a whole request one time.
            os.utime(self._path(name), ns=(time.time_ns(),) * 2)
        except OSError:
            return False
        return True

    def _put(self, name: bytes, entry: bytes) -> None:
        path, self._free_bytes = self._path(name), self._free_bytes - len(entry)
        with (
            suppress(OSError),
            tempfile.NamedTemporaryFile("wb", 0, prefix=f"{path.name}.", suffix=".part", dir=self._folder) as file,
        ):
            file.write(entry)
            os.link(file.name, path)

    def _make_room(self) -> None:
        if self._free_bytes >= 0:
            return
        files = []
        with suppress(OSError):
            for path in (own for own in self._folder.iterdir() if _OURS.fullmatch(own.name)):
                with suppress(OSError):
                    files.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
        used_bytes = sum(size for _, size, _ in files)
        for _, size, path in sorted(files) if used_bytes > self._room_bytes else ():
            if used_bytes <= _LOW_WATER * self._room_bytes:
                break
            with suppress(OSError):
                path.unlink()
            used_bytes -= size
        # It looks again before the folder can be full, since others write too.
        self._free_bytes = int(min(self._room_bytes - used_bytes, (1 - _LOW_WATER) * self._room_bytes))


def usable_folder(name: str) -> Path:
    """Raises `InputError`."""
    try:
        (folder := Path(name).absolute()).mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder):
            return folder
    except (OSError, ValueError) as error:
        raise InputError(f"--kv-tier-dir {name}: it is no folder that can be written ({error}).") from None
