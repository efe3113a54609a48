"""CSV in which numbers are exact, and text is never taken for a formula."""

import csv
import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.csv

from testbed.results.report.text import Rounded, Sheet

_ROWS_AT_ONCE = 50_000
# By this mark Excel knows UTF-8.
_BYTE_ORDER_MARK = "\ufeff"


def sheet_csv(sheet: Sheet) -> str:
    out = io.StringIO()
    # Where the separator is a semicolon, unquoted text could start a cell of its own.
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_escape_formula(" ".join(header.split())) for header in sheet.headers)
    writer.writerows(map(_cell_value, row) for row in sheet.rows)
    return _BYTE_ORDER_MARK + out.getvalue()


def table_csv(table: pa.Table) -> Iterator[bytes]:
    """Yields a stored table as CSV a batch of rows at a time, without the columns of lists, which CSV cannot hold."""
    yield _BYTE_ORDER_MARK.encode()
    table = table.select([field.name for field in table.schema if not pa.types.is_list(field.type)])
    for index, batch in enumerate(table.to_batches(_ROWS_AT_ONCE)):
        escaped = pa.record_batch([_escape_formulas(column) for column in batch.columns], table.column_names)
        out = io.BytesIO()
        pyarrow.csv.write_csv(escaped, out, pyarrow.csv.WriteOptions(include_header=index == 0))
        yield out.getvalue()


def _cell_value(cell: str) -> str | float | None:
    if isinstance(cell, Rounded):
        return cell.value
    return _escape_formula(cell)


def _escape_formulas(column: pa.Array) -> pa.Array:
    if not (pa.types.is_dictionary(column.type) or pa.types.is_string(column.type)):
        return column
    labels = column.dictionary_encode()
    return pa.array(map(_escape_formula, labels.dictionary.to_pylist()), pa.string()).take(labels.indices)


def _escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would evaluate."""
    if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")):
        return f"'{text}"
    return text
