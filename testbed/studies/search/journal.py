"""A search on disk. Its steps are fixed by its settings and its jobs' results, so it resumes by running again.

A study is a folder: `study.json`, `jobs.jsonl` with a line for each finished job, `progress.json` until it ends, and
then `config.yaml`.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

import testbed
from testbed.config.axes import split_axes
from testbed.config.files import read_stored, trace_digest, writing
from testbed.config.launch import without_keys
from testbed.config.settings import Settings, json_value, settings_where
from testbed.cost.constants import FIT_FILE
from testbed.cost.kernels import CURVES_FILE
from testbed.errors import InputError
from testbed.results.storage import store
from testbed.studies.search.workers import Here, Workers

FORMAT_VERSION = 1
# Raise this when jobs come to give other results, so that an unfinished study's old ones are not taken up.
_JOBS_REVISION = 2
_MAY_CHANGE_ON_RESUME = settings_where(lambda flag: flag.may_change_on_resume)
_PROGRESS = "progress.json"
Json = dict[str, Any]


class Journal:
    """Runs jobs, and remembers their results. Without a file it does so only in memory.

    If a write fails the study goes on in memory, and what is on disk stays an unfinished study that can be resumed.
    """

    def __init__(self, pool: Workers | None = None, folder: Path | None = None, file: IO[bytes] | None = None) -> None:
        self.folder = folder
        # Requests sent by this study's jobs, and how many jobs it found done.
        self.requests = self.resumed = 0
        self.store_error: str | None = None
        self._pool = pool or Here()
        self._file = file
        self._results: dict[str, Json] = {}
        if file:
            self._read(file)

    def run(self, function: Callable[[Any], Json], jobs: Sequence[Any], here: bool = False) -> list[Json]:
        """A job is a named tuple. A result is written as soon as it is ready, whatever the others do."""
        keys = [_digest([function.__name__, job]) for job in jobs]
        missing = {key: job for key, job in zip(keys, jobs, strict=True) if key not in self._results}
        order = list(missing)
        for index, result in (Here() if here else self._pool).as_done(function, list(missing.values())):
            line = json.dumps({"job": order[index], "kind": function.__name__, "result": result}, allow_nan=False)
            # A job whose run could not be stored must run again when the study is resumed.
            self.store_error = self.store_error or result.get("store_error")
            self._save(self._append, line)
            self._take(json.loads(line))
        return [dict(self._results[key]) for key in keys]

    def note(self, stage: str, done: int, total: int, **so_far: Any) -> None:
        """Leaves word of how far the study has come, for `progress_of`."""
        progress = {"format_version": FORMAT_VERSION, "stage": stage, "done": done, "total": total} | so_far
        self._save(lambda folder: _write(folder / _PROGRESS, progress))

    def finish(self, summary: Json, config: Json | None) -> Json:
        """Stores the answer, and returns the summary with the `config_file` that holds `config`, if there is one."""
        stored = summary | {"config_file": str(self.folder / "config.yaml") if self.folder and config else None}
        self._save(_write_answer, stored, config)
        return summary | {"config_file": None} if self.store_error else stored

    def _save(self, write: Callable[..., None], *content: Any) -> None:
        """Calls `write` with the study's folder and `content`, unless there is no folder or a write has failed."""
        if self.folder is None or self.store_error:
            return
        try:
            write(self.folder, *content)
        except OSError as error:
            self.store_error = store.store_error_text(self.folder.parent, "study", error)
        except InputError as error:
            self.store_error = str(error)

    def _append(self, _: Path, line: str) -> None:
        assert self._file
        self._file.write(line.encode() + b"\n")
        os.fsync(self._file.fileno())

    def _take(self, entry: Json) -> None:
        self._results[entry["job"]] = entry["result"]
        self.requests += entry["result"].get("sent", 0)

    def _read(self, file: IO[bytes]) -> None:
        """A line that a kill cut short is dropped."""
        file.seek(0)
        whole = file.read().rpartition(b"\n")[0]
        file.truncate(len(whole) + bool(whole))
        for line in whole.splitlines():
            try:
                self._take(json.loads(line))
            except (ValueError, KeyError, TypeError, AttributeError):
                continue
        self.resumed = len(self._results)


@contextmanager
def open_journal(kind: str, values: Json, settings: Settings, pool: Workers) -> Iterator[Journal]:
    """Takes up the newest unfinished study of these values and of the files that they name, or starts one.

    `settings` are the values as parsed, less any lists.
    """
    if not (out := settings.out):
        yield Journal(pool)
        return
    store.prepare(root := Path(out).absolute())
    config = json_value({name: value for name, value in values.items() if name not in _MAY_CHANGE_ON_RESUME})
    if settings.launch:
        config["launch"] = without_keys(settings.launch, settings)
    # Flags give text where Python gives numbers.
    lists = {str(axis): [str(each).lower() for each in json_value(own)] for axis, own in split_axes(values)[1].items()}
    files = list(_file_digests([config, str(FIT_FILE), str(CURVES_FILE)]))
    question = settings.replace(**dict.fromkeys(_MAY_CHANGE_ON_RESUME))
    fingerprint = _digest([kind, question, sorted(config), lists, sorted(files), testbed.__version__, _JOBS_REVISION])
    unfinished = (path for path in sorted(root.glob(f"*-{kind}-*"), reverse=True) if _awaits(path, fingerprint))
    new = root / f"{datetime.now():%Y%m%d-%H%M%S}-{kind}-{secrets.token_hex(4)}"
    for folder in (*unfinished, new):
        folder.mkdir(exist_ok=True)
        # Unbuffered, or closing it would try a failed write again.
        with (folder / "jobs.jsonl").open("a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            journal = Journal(pool, folder, file)
            if folder == new:
                created = datetime.now(UTC).isoformat(timespec="seconds")
                facts = {
                    "kind": kind,
                    "created": created,
                    "config": config,
                    "fingerprint": fingerprint,
                    "summary": None,
                }
                try:
                    _write(folder / "study.json", {"format_version": FORMAT_VERSION, **facts})
                except InputError:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
            try:
                with _locked(folder, fcntl.LOCK_EX):
                    yield journal
            except InputError:
                # Running it again would only be refused again. Measurements are worth keeping even so.
                if folder == new and (settings.backend == "sim" or not journal.requests):
                    shutil.rmtree(folder, ignore_errors=True)
                raise
            return


def load_study(path: str | os.PathLike[str]) -> Json:
    """The content of a stored study's `study.json`. Its `summary` is None while it is unfinished.

    Raises `InputError` if it is missing, damaged, or from a newer release.
    """
    file = Path(path).expanduser()
    file = file if file.name == "study.json" else file / "study.json"
    info = read_stored(file, "study", FORMAT_VERSION)
    if "summary" not in info:
        raise InputError(f"{file} is not a testbed study.")
    return info


def progress_of(folder: Path) -> Json:
    """An unfinished study's last note, if it has left one, and whether it is `running`."""
    try:
        with _locked(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
            running = False
    except OSError as error:
        running = isinstance(error, BlockingIOError)
    try:
        return read_stored(folder / _PROGRESS, "study", FORMAT_VERSION) | {"running": running}
    except InputError:
        return {"running": running}


def _awaits(folder: Path, fingerprint: str) -> bool:
    try:
        info = load_study(folder)
    except InputError:
        return False
    return info.get("fingerprint") == fingerprint and info["summary"] is None


def _write_answer(folder: Path, summary: Json, config: Json | None) -> None:
    import yaml

    if config is not None:
        with writing(folder / "config.yaml") as file:
            file.write(yaml.safe_dump(config, sort_keys=False))
    _write(folder / "study.json", load_study(folder) | {"summary": summary})
    (folder / _PROGRESS).unlink(missing_ok=True)


def _write(path: Path, content: Json) -> None:
    with writing(path) as file:
        file.write(json.dumps(content, indent=1, allow_nan=False) + "\n")


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    """A running study holds its folder's lock. A reader's glance at it must not make one skip the study."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, how)
        yield
    finally:
        os.close(handle)


def _digest(value: Any) -> str:
    def plain(part: Any) -> Any:
        if isinstance(part, Settings):
            return json_value(part.model_dump(exclude_defaults=True, exclude={"api_key"}))
        return [plain(each) for each in part] if isinstance(part, list | tuple) else json_value(part)

    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:32]


def _file_digests(value: Any) -> Iterator[str]:
    """Of every file that some text among the values names: traces, profiles, policies, GPUs and models' configs."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _file_digests(each)
    elif isinstance(value, str) and len(value) < 1024 and "\0" not in value:
        for word in sorted({value, *re.split("[=:, ]", value)} - {""}):
            paths = (os.path.expanduser(word), os.path.join(word, "config.json"))  # noqa: PTH111, PTH118
            yield from filter(None, (trace_digest(Path(path)) for path in paths if os.path.exists(path)))  # noqa: PTH110
