"""`--torch-profile`: a trace of the host's and the device's work, for Perfetto."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from testbed.config.files import staging, unused_path
from testbed.errors import InputError

_NO_SPAN = nullcontext()


class Tracer:
    """Records with torch's profiler if it is given a file, and otherwise does nothing."""

    def __init__(self, file: str | None) -> None:
        """Checks that the file can be written. Raises `InputError`."""
        self._path = Path(file) if file else None
        self._is_recording = False
        self.warnings: list[str] = []
        if not self._path:
            return
        if self._path.is_dir() or not self._path.parent.is_dir():
            raise InputError(f"--torch-profile {file}: name a file in a folder that exists.")
        self.warnings.append("--torch-profile slows every step, so these latencies are too high.")

    def span(self, name: str) -> AbstractContextManager[object]:
        """Returns a context that names a part of the trace."""
        return torch.profiler.record_function(name) if self._is_recording else _NO_SPAN

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records what runs inside it. No file is overwritten: a second trace gets -2 in its name, and so on."""
        path = self._path
        if not path:
            yield
            return
        with torch.profiler.profile(acc_events=False) as profile:
            self._is_recording = True
            try:
                yield
            finally:
                self._is_recording = False
        if path.is_file() and path.stat().st_size:
            path = unused_path(path)
        with staging(path, "--torch-profile") as draft:
            profile.export_chrome_trace(str(draft))
