"""The runs and studies below a folder. A browser names them only by their keys here, and never by a path."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError, create_model

from testbed.config.slo import METRICS
from testbed.dashboards.curves import LISTED_FIGURES, Entry
from testbed.errors import InputError
from testbed.results.metrics.sample import STATISTICS, latency_key
from testbed.results.report.run_report import trust_lines
from testbed.results.storage.store import load_run, reading
from testbed.results.storage.tables import TABLES
from testbed.studies.search.journal import load_study

_RUN_FILES = ("run.json", *(f"{table}.parquet" for table in TABLES))
_PARQUET_END = b"PAR1"
_LATENCIES = [latency_key(statistic, metric) for statistic in STATISTICS for metric in METRICS]
_Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
_intervals: Any = dict.fromkeys(_LATENCIES, (Annotated[list[_Figure], Field(max_length=2)] | None, ...))
# What the first page relies on in every run's summary, so that no damaged one can take the page down.
_fields: Any = {
    **dict.fromkeys((*LISTED_FIGURES, *_LATENCIES, "request_rate", "output_throughput"), (_Figure, ...)),
    **dict.fromkeys(("completed", "rejected", "failed"), (int, ...)),
    **dict.fromkeys(("steady", "slo_met"), (bool | None, ...)),
    "intervals": (create_model("Intervals", **_intervals), ...),
    "warnings": (list[str], ...),
}
_Listed = create_model("Listed", **_fields)


@dataclass(frozen=True)
class Study:
    name: str
    path: Path
    info: dict[str, Any]


@dataclass
class Contents:
    """Each by its name, and the newest first."""

    runs: dict[str, Entry] = field(default_factory=dict)
    studies: dict[str, Study] = field(default_factory=dict)
    # Why each of the others cannot be opened.
    damaged: dict[str, str] = field(default_factory=dict)

    def named(self, among: Mapping[str, Any], name: str) -> Any:
        """Raises `InputError`."""
        if name not in among:
            raise InputError(self.damaged.get(name) or f"There is nothing called {name} in this folder.")
        return among[name]


class RunIndex:
    """Only what has changed since the last look is read again."""

    def __init__(self, *roots: Path) -> None:
        self.roots = roots
        self._known: dict[Path, tuple[object, Entry | Study | str]] = {}

    def contents(self) -> Contents:
        known, found = self._known, Contents()
        present: dict[Path, tuple[object, Entry | Study | str]] = {}
        items: dict[str, Entry | Study | str] = {}
        seen: set[tuple[int, int]] = set()
        for root in self.roots:
            for folder, stamp, opener in _folders(root, seen):
                inner = folder.relative_to(root).as_posix() if folder != root else root.absolute().name
                name = _text(str(folder) if inner in items else inner)
                unchanged = folder in known and known[folder][0] == stamp
                present[folder] = known[folder] if unchanged else (stamp, _opened(opener, name, folder))
                items[name] = present[folder][1]
        self._known = present
        for name, item in sorted(items.items(), key=lambda pair: _created(pair[1]), reverse=True):
            if isinstance(item, Entry):
                found.runs[name] = item
            elif isinstance(item, Study):
                found.studies[name] = item
            else:
                found.damaged[name] = item
        return found


Opener = Callable[[str, Path], Entry | Study | str]


def _folders(folder: Path, seen: set[tuple[int, int]]) -> Iterable[tuple[Path, object, Opener]]:
    """Those of runs and studies, with a stamp that changes when their files do. Links are followed once."""
    try:
        status = folder.stat()
        if (status.st_dev, status.st_ino) in seen:
            return []
        seen.add((status.st_dev, status.st_ino))
        entries = {entry.name: entry for entry in os.scandir(folder) if not entry.name.startswith(".")}
        for files, opener in ((_RUN_FILES, _open_run), (("study.json",), _open_study)):
            if files[0] in entries or all(name in entries for name in files[1:] or files):
                stats = (entries[name].stat() for name in files if name in entries)
                return [(folder, [(own.st_mtime_ns, own.st_size) for own in stats], opener)]
        below = sorted(name for name, entry in entries.items() if entry.is_dir())
    except FileNotFoundError as error:
        return [_unreadable(folder, error)] if folder.exists() else []
    except OSError as error:
        return [_unreadable(folder, error)]
    return [own for name in below for own in _folders(folder / name, seen)]


def _unreadable(folder: Path, error: OSError) -> tuple[Path, object, Opener]:
    return folder, object(), lambda *_: f"{error.filename or folder}: {error.strerror}."


def _opened(opener: Opener, name: str, folder: Path) -> Entry | Study | str:
    try:
        return opener(name, folder)
    except InputError as error:
        return _text(str(error))


def _open_run(name: str, folder: Path) -> Entry:
    run = load_run(folder)
    for file in (folder / own for own in _RUN_FILES[1:]):
        try:
            with file.open("rb") as opened:
                written_ns = os.fstat(opened.fileno()).st_mtime_ns
                opened.seek(max(0, opened.seek(0, os.SEEK_END) - len(_PARQUET_END)))
                if opened.read() != _PARQUET_END:
                    raise InputError(f"{file} is damaged: it was cut short.")
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}.") from error
    try:
        _Listed.model_validate(run.info["summary"], strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{folder / 'run.json'} is damaged: {fault['loc'][0]}: {fault['msg']}.") from None
    with reading(folder / "run.json"):
        trust_lines([run]), trust_lines([run, run])
        return Entry.of(name, run, written_ns)


def _open_study(name: str, folder: Path) -> Study:
    info = load_study(folder)
    if not (isinstance(info.get("kind"), str) and isinstance(info.get("config"), dict)):
        raise InputError(f"{folder / 'study.json'} is damaged: it has no kind or no config.")
    return Study(name, folder, info)


def _created(item: Entry | Study | str) -> tuple[str, int]:
    """A sweep stores several runs in one second."""
    if isinstance(item, Entry):
        return str(item.run.info.get("created")), item.written_ns
    return str(item.info.get("created")) if isinstance(item, Study) else "", 0


def _text(name: str) -> str:
    """A file's name need not be valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()
