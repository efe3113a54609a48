"""Reads recorded traffic. The format is told from a file's content, never from its name.

`files` opens a file as a `TableSource` of named columns. `names` says which column is which, and `table` or
`chats` makes
requests of them. `bench` and `runs` read the two kinds of result.
"""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from testbed.config.files import trace_digest
from testbed.config.groups.load import shares_of
from testbed.config.settings import Settings
from testbed.workload.trace import Trace
from testbed.workload.traces import bench, runs
from testbed.workload.traces.chats import holds_whole_chats, read_chats
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.formats import refuse_unsupported
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.rows.outcomes import refuse_unsupported_rows
from testbed.workload.traces.rows.roles import assign_roles, recognised_roles
from testbed.workload.traces.sources.base import CellError, TableSource
from testbed.workload.traces.sources.json_records import JsonSource
from testbed.workload.traces.sources.opening import open_table
from testbed.workload.traces.table import read_table

__all__ = ["read_trace"]


def read_trace(settings: Settings, flag: str = "--trace", default_block_size: int | None = None) -> Trace:
    """The first request arrives at 0. Rows are put in order of time, and equal times keep the file's order.

    Raises `InputError` for a file that is faulty, ambiguous or too large, and for a flag that it has no use for.
    """
    reading = ReadContext(Path(settings.trace or ""), settings, flag)
    reading.default_block_size = default_block_size
    trace, stored = _read(reading)
    reading.refuse_idle_flags(trace.format)
    if part := settings.trace_part:
        trace = trace._replace(
            workload=trace.workload.between(*(round(own * len(trace.workload)) for own in shares_of(part)))
        )
        if not len(trace.workload):
            raise reading.error(f"--trace-part {part} of it holds no request")
    # `trace_digest` goes by this name, whatever the file holds. Any other file need not be read twice.
    digest = trace_digest(reading.path) if reading.path.name == runs.INFO else hashlib.sha256(stored).hexdigest()
    return trace._replace(workload=replace(trace.workload, sha256=digest), warnings=tuple(reading.warnings))


def _read(reading: ReadContext) -> tuple[Trace, bytes]:
    """Also returns the bytes of the file that held the requests."""
    if runs.is_folder(reading.path):
        return runs.read_folder(reading, reading.path)
    grid, stored = open_table(reading, partial(recognised_roles, reading))
    if isinstance(grid, JsonSource):
        if runs.is_info(grid.first):
            return runs.read_beside(reading)
        if bench.is_result(grid.first):
            return bench.read_bench(reading, grid), stored
        refuse_unsupported(reading, grid.first)
        grid.load()
    elif grid.kind == "Parquet" and runs.is_requests(grid):
        return runs.read_requests(reading, grid), stored
    return _rows(reading, grid), stored


def _rows(reading: ReadContext, grid: TableSource) -> Trace:
    columns = Columns.read(grid, assign_roles(reading, grid))
    try:
        refuse_unsupported_rows(columns)
        if "messages" in columns and holds_whole_chats(reading, columns):
            return read_chats(reading, columns)
        return read_table(reading, grid, columns)
    except CellError as error:
        raise reading.error(error.cause, grid.place(error.row)) from None
