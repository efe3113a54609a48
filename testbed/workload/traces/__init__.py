"""Reads recorded traffic. The format is told from a file's content, never from its name.

`delimited`, `json_records` and `parquet` turn a file into a `Grid` of named columns. `names` says which column
is which, and `table` or `chats` makes requests of them. `bench` and `runs` read the two kinds of result.
"""

import hashlib
import re
from dataclasses import replace
from pathlib import Path

from testbed.config.files import trace_digest
from testbed.config.groups.load import shares_of
from testbed.config.settings import Settings
from testbed.config.tables import as_text, read_bytes
from testbed.workload.trace import Trace
from testbed.workload.traces import bench, runs
from testbed.workload.traces.chats import read_chats
from testbed.workload.traces.delimited import DelimitedGrid
from testbed.workload.traces.grid import CellError, Grid
from testbed.workload.traces.json_records import JsonGrid, json_start
from testbed.workload.traces.names import assign_roles
from testbed.workload.traces.reading import Reading
from testbed.workload.traces.table import read_table

__all__ = ["read_trace"]


def read_trace(settings: Settings) -> Trace:
    """The first request arrives at 0. Rows are put in order of time, and equal times keep the file's order.

    Raises `InputError` for a file that is faulty, ambiguous or too large, and for a flag that it has no use for.
    """
    reading = Reading(Path(settings.trace or ""), settings)
    trace, stored = _read(reading)
    reading.refuse_idle_flags(trace.format)
    if part := settings.trace_part:
        trace = trace._replace(
            workload=trace.workload.between(*(round(own * len(trace.workload)) for own in shares_of(part)))
        )
        if not len(trace.workload):
            raise reading.fault(f"--trace-part {part} of it holds no request")
    # `trace_digest` goes by this name, whatever the file holds. Any other file need not be read twice.
    digest = trace_digest(reading.path) if reading.path.name == runs.INFO else hashlib.sha256(stored).hexdigest()
    return trace._replace(workload=replace(trace.workload, sha256=digest), warnings=tuple(reading.warnings))


def _read(reading: Reading) -> tuple[Trace, bytes]:
    """Also returns the bytes of the file that held the requests."""
    if runs.is_folder(reading.path):
        return runs.read_folder(reading, reading.path)
    content, stored = read_bytes(reading.path, "--trace")
    if content.startswith(b"PAR1"):
        from testbed.workload.traces.parquet import ParquetGrid

        parquet = ParquetGrid(reading, content)
        return runs.read_requests(reading, parquet) if runs.is_requests(parquet) else _rows(reading, parquet), stored
    text = as_text(content, reading.path, "--trace")
    del content
    if not re.search(r"\S", text):
        raise reading.fault("it is empty, so it holds no requests")
    if (start := json_start(text)) is None:
        return _rows(reading, DelimitedGrid(reading, text)), stored
    records = JsonGrid(reading, text, start)
    if runs.is_info(records.first):
        return runs.read_beside(reading)
    if bench.is_result(records.first):
        return bench.read_bench(reading, records), stored
    return _rows(reading, records.load()), stored


def _rows(reading: Reading, grid: Grid) -> Trace:
    roles = assign_roles(reading, grid)
    try:
        return read_chats(reading, grid, roles["messages"]) if "messages" in roles else read_table(reading, grid, roles)
    except CellError as error:
        raise reading.fault(error.cause, grid.place(error.row)) from None
