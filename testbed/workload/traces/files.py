"""Opens any file of rows as a grid. Every table that testbed reads comes through here."""

import re

from testbed.config.tables import as_text, read_bytes
from testbed.workload.traces.context import Reading
from testbed.workload.traces.delimited import DelimitedGrid
from testbed.workload.traces.json_records import JsonGrid, json_start
from testbed.workload.traces.table_source import Grid, Recogniser


def open_grid(reading: Reading, recognise: Recogniser) -> tuple[Grid, bytes]:
    """Returns the grid and the file's bytes. A `JsonGrid` has yet to be loaded. Raises `InputError`."""
    content, stored = read_bytes(reading.path, reading.flag)
    if content.startswith(b"PAR1"):
        from testbed.workload.traces.parquet import ParquetGrid

        return ParquetGrid(reading, content), stored
    text = as_text(content, reading.path, reading.flag)
    del content
    if not re.search(r"\S", text):
        raise reading.fault(f"it is empty, so it holds no {reading.items}")
    if (start := json_start(text)) is None:
        return DelimitedGrid(reading, text, recognise), stored
    return JsonGrid(reading, text, start, recognise), stored
