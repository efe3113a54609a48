"""Runs on disk. A run is a folder with `run.json` and Parquet tables; opening one runs no code."""

import json
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from testbed.config.files import read_stored
from testbed.errors import InputError
from testbed.results.records import Records, Table
from testbed.results.run import Run
from testbed.results.steps import stretch_ns
from testbed.results.storage.tables import OUTLINE, arrow_table, tables_of

FORMAT_VERSION = 1
_ROWS_PER_WRITE = 1 << 17
_SECTIONS = {"backend": str, "config": dict, "engine": dict, "hardware": dict, "summary": dict}


def prepare(out: Path) -> None:
    """Finds out before a long run, not after it, that its results cannot be stored."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"--out {out}: cannot store runs there: {error.strerror}.") from error


def make_run(info: dict[str, Any], records: Records, out: Path | None) -> Run:
    """Stores the run in a new folder under `out`, whole or not at all.

    With no `out` it stays in memory. So it does if writing fails, and then its `store_error` says why.
    """
    info = {"format_version": FORMAT_VERSION, **info}
    if out is None:
        return Run(info, partial(arrow_table, records))
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{info['backend']}-{secrets.token_hex(4)}"
    folder = (out / name).absolute()
    draft = folder.with_name(f".{name}")
    try:
        draft.mkdir(parents=True)
        for table in tables_of(records):
            _write_table(records, table, draft / f"{table}.parquet")
        (draft / "run.json").write_text(json.dumps(info, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        draft.rename(folder)
    except OSError as error:
        return Run(info, partial(arrow_table, records), store_error=store_error_text(out, "run", error))
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Run(info, partial(_read_table, folder), folder)


def store_error_text(out: Path, kind: str, error: OSError) -> str:
    # Arrow wraps the system's reason in words of its own.
    reason = os.strerror(error.errno) if error.errno else error
    return f"--out {out}: cannot store the {kind}: {reason}. Make room there, or name another folder."


def load_run(path: str | os.PathLike[str]) -> Run:
    """Opens a stored run, given its folder or its `run.json`. Tables are read when first used.

    Raises `InputError` if it is missing, damaged, or from a newer release.
    """
    folder = Path(path).expanduser().absolute()
    if folder.name == "run.json":
        folder = folder.parent
    file = folder / "run.json"
    info = read_stored(file, "run", FORMAT_VERSION)
    for section, kind in _SECTIONS.items():
        if not isinstance(info.get(section), kind):
            raise InputError(f"{file} is damaged: it has no {section}.")
    return Run(info, partial(_read_table, folder), folder)


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Stored JSON may have been edited or cut anywhere, which shows only when the part is used."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it has no {error.args[0]}" if type(error) is KeyError else f"a value is not of its kind ({error})"
        raise InputError(f"{what} is damaged: {cause}.") from error


def find_runs(root: Path) -> tuple[list[Run], list[str]]:
    """The runs at or below a folder, and a message for each that cannot be opened."""
    runs, faults = [], []
    for file in sorted(root.rglob("run.json")):
        if not any(part.startswith(".") for part in file.relative_to(root).parts):
            try:
                runs.append(load_run(file))
            except InputError as error:
                faults.append(str(error))
    return runs, faults


def _write_table(records: Records, name: str, path: Path) -> None:
    """A batch of rows at a time, so that a long run is never in memory twice."""
    long_tables = {"steps": records.steps["steps"], OUTLINE: records.steps["steps"], "requests": records.requests["id"]}
    rows, each = (len(long_tables[name]), _ROWS_PER_WRITE) if name in long_tables else (1, sys.maxsize)
    schema = arrow_table(records, name, slice(0, 1)).schema
    with pq.ParquetWriter(path, schema, use_dictionary=["status", "reason", "tenant"], compression="zstd") as writer:
        for start in range(0, rows or 1, each):
            writer.write_table(arrow_table(records, name, slice(start, start + each)))


def read_table(run: Run, name: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Of a stored run. Raises `InputError`."""
    assert run.path
    return _read_table(run.path, name, columns)


def read_columns(run: Run, table: str, *names: str) -> Table:
    """A null is NaN."""
    read = read_table(run, table, names)
    return {name: read[name].to_numpy() for name in names}


def read_steps_around(run: Run, replica: int, from_ns: int, to_ns: int) -> Table:
    """At least those of a replica that overlap that time. Most of a long run's are not read."""

    def matters(group: pq.RowGroupMetaData) -> bool:
        known = {own.path_in_schema: own.statistics for own in map(group.column, range(group.num_columns))}
        replicas, starts = known["replica"], known["start_ns"]
        end_ns = starts.max + stretch_ns(*(known[name].max for name in ("steps", "duration_ns", "growth_ns")))
        return bool(replicas.min <= replica <= replicas.max and starts.min < to_ns and end_ns >= from_ns)

    assert run.path
    with _opened(run.path, "steps") as file:
        table = file.read_row_groups([at for at in range(file.num_row_groups) if matters(file.metadata.row_group(at))])
    return {name: table[name].to_numpy() for name in table.column_names}


def _read_table(folder: Path, name: str, columns: Sequence[str] | None = None) -> pa.Table:
    with _opened(folder, name) as file:
        return file.read() if columns is None else file.read(columns).select(columns)


@contextmanager
def _opened(folder: Path, table: str) -> Iterator[pq.ParquetFile]:
    path = folder / f"{table}.parquet"
    try:
        with pa.memory_map(os.fsencode(path)) as opened:
            yield pq.ParquetFile(opened)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
