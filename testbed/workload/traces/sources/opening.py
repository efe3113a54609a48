"""Opens any file of rows as a grid. Every table that testbed reads comes through here."""

import re

from testbed.config.tables import as_text, read_bytes
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import Recogniser, TableSource
from testbed.workload.traces.sources.delimited import DelimitedSource
from testbed.workload.traces.sources.json_records import JsonSource, json_start


def open_table(reading: ReadContext, recognise: Recogniser) -> tuple[TableSource, bytes]:
    """Returns the grid and the file's bytes. A `JsonSource` has yet to be loaded. Raises `InputError`."""
    content, stored = read_bytes(reading.path, reading.flag)
    if content.startswith(b"PAR1"):
        from testbed.workload.traces.sources.parquet import ParquetSource

        return ParquetSource(reading, content), stored
    text = as_text(content, reading.path, reading.flag)
    del content
    if not re.search(r"\S", text):
        raise reading.error(f"it is empty, so it holds no {reading.items}")
    if (start := json_start(text)) is None:
        return DelimitedSource(reading, text, recognise), stored
    return JsonSource(reading, text, start, recognise), stored
