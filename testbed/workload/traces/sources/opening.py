"""Opens any file of rows as a `TableSource`. Every table that testbed reads comes through here."""

import re
from typing import NamedTuple

from testbed.config.tables import as_text, read_bytes
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import Recogniser, TableSource
from testbed.workload.traces.sources.delimited import DelimitedSource
from testbed.workload.traces.sources.json_records import JsonSource, json_start


class OpenedTable(NamedTuple):
    """A source, and its file's bytes as they are on disk."""

    source: TableSource
    stored_bytes: bytes


def open_table(context: ReadContext, recognise: Recogniser) -> OpenedTable:
    """Opens the file in the syntax that its content shows. A `JsonSource` has yet to be loaded. Raises `InputError`."""
    content, stored_bytes = read_bytes(context.path, context.flag)
    if content.startswith(b"PAR1"):
        from testbed.workload.traces.sources.parquet import ParquetSource

        return OpenedTable(ParquetSource(context, content), stored_bytes)
    text = as_text(content, context.path, context.flag)
    del content
    if not re.search(r"\S", text):
        raise context.error(f"it is empty, so it holds no {context.items}")
    start = json_start(text)
    if start is None:
        return OpenedTable(DelimitedSource(context, text, recognise), stored_bytes)
    return OpenedTable(JsonSource(context, text, start, recognise), stored_bytes)
