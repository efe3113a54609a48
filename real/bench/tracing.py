"""`--torch-profile`: a trace of the host's and the device's work, for Perfetto."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from testbed.config.files import staging, unused_path
from testbed.errors import InputError

_NOTHING = nullcontext()


class Tracer:
    def __init__(self, file: str | None) -> None:
        """Raises `InputError`."""
        self._path = Path(file) if file else None
        self._is_on = False
        self.warnings = ["--torch-profile slows every step, so these latencies are too high."] * bool(file)
        if self._path and (self._path.is_dir() or not self._path.parent.is_dir()):
            raise InputError(f"--torch-profile {file}: name a file in a folder that exists.")

    def span(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(name) if self._is_on else _NOTHING

    @contextmanager
    def recording(self) -> Iterator[None]:
        """No file is overwritten: a second trace gets -2 in its name, and so on."""
        if not (path := self._path):
            yield
            return
        with torch.profiler.profile(acc_events=False) as profile:
            self._is_on = True
            try:
                yield
            finally:
                self._is_on = False
        if path.is_file() and path.stat().st_size:
            path = unused_path(path)
        with staging(path, "--torch-profile") as draft:
            profile.export_chrome_trace(str(draft))
