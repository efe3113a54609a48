"""CSV in which numbers are exact, and text is never taken for a formula."""

import csv
import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.csv

from testbed.results.report.text import Rounded, Sheet

_ROWS_AT_ONCE = 50_000
# By this mark Excel knows UTF-8.
_MARK = "\ufeff"


def sheet_csv(sheet: Sheet) -> str:
    out = io.StringIO()
    # Where the separator is a semicolon, unquoted text could start a cell of its own.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_inert(" ".join(header.split())) for header in sheet.headers)
    writer.writerows([cell.value if isinstance(cell, Rounded) else _inert(cell) for cell in row] for row in sheet.rows)
    return _MARK + out.getvalue()


def table_csv(table: pa.Table) -> Iterator[bytes]:
    """In pieces, and without the columns of lists, which CSV cannot hold."""
    yield _MARK.encode()
    table = table.select([field.name for field in table.schema if not pa.types.is_list(field.type)])
    for index, batch in enumerate(table.to_batches(_ROWS_AT_ONCE)):
        out, options = io.BytesIO(), pyarrow.csv.WriteOptions(include_header=not index)
        pyarrow.csv.write_csv(
            pa.record_batch(list(map(_inert_column, batch.columns)), table.column_names), out, options
        )
        yield out.getvalue()


def _inert_column(column: pa.Array) -> pa.Array:
    if not (pa.types.is_dictionary(column.type) or pa.types.is_string(column.type)):
        return column
    labels = column.dictionary_encode()
    return pa.array(map(_inert, labels.dictionary.to_pylist()), pa.string()).take(labels.indices)


def _inert(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text
