"""Parquet files as named columns. Importing this imports pyarrow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from testbed.config.tables import MAX_BYTES
from testbed.errors import InputError
from testbed.workload.traces.cells.times import NS_PER_UNIT, Nanoseconds
from testbed.workload.traces.context import ReadContext

_ROWS_PER_BATCH = 1 << 16


class ParquetSource:
    """A Parquet file. The fields of a struct are columns whose names have dots."""

    kind = "Parquet"
    delimiter = ""

    def __init__(self, context: ReadContext, content: bytes) -> None:
        self._context = context
        with self._reporting_damage():
            self._metadata = metadata = pq.read_metadata(pa.BufferReader(content))
            context.check_count(metadata.num_rows)
            # By group, since pyarrow aborts the process when asked about a column whose metadata is damaged.
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            self._check_size(sum(group.total_byte_size for group in groups))
            leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
            # Text stays a dictionary, since a long value that is repeated would otherwise be spelled out each time.
            text_columns = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
            self._file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=text_columns)
            self._types = dict(_leaf_fields(self._file.schema_arrow, ""))
            self.names = list(self._types)

    def columns(self, indices: Sequence[int]) -> list[list[Any]]:
        names = [self.names[index] for index in indices]
        columns: list[list[Any]] = [[] for _ in names]
        nested_bytes = 0
        with self._reporting_damage():
            for table in self._batches(names):
                # Lists of equal values take next to no room until they are read.
                nested_bytes += sum(column.nbytes for column in table.columns if pa.types.is_nested(column.type))
                self._check_size(nested_bytes)
                while any(pa.types.is_struct(field.type) for field in table.schema):
                    table = table.flatten()
                table.validate(full=True)
                for column, name in zip(columns, names, strict=True):
                    for chunk in table[name].chunks:
                        column += _to_python(chunk)
            if len(set(map(len, columns))) > 1:
                raise ValueError("its columns differ in length")
        return columns

    def sample(self, index: int) -> list[Any]:
        """Returns a made-up value of the column's type, which saves reading it."""
        column_type = self._types[self.names[index]]
        if pa.types.is_timestamp(column_type):
            return [datetime.min]
        if pa.types.is_temporal(column_type):
            return [timedelta()]
        if pa.types.is_integer(column_type) or pa.types.is_floating(column_type):
            return [0]
        return []

    def place(self, row: int) -> str:
        return f"row {row + 1}"

    def _batches(self, names: list[str]) -> Iterator[pa.Table]:
        # Dictionaries inside lists cannot be joined across groups of rows.
        for group in range(self._metadata.num_row_groups):
            for batch in self._file.iter_batches(_ROWS_PER_BATCH, [group], names, use_threads=False):
                yield pa.Table.from_batches([batch])

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > MAX_BYTES:
            raise self._context.error(
                f"it unpacks to over {MAX_BYTES >> 20} MiB, which is the limit. Cut it to the part that you need"
            )

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        """Turns what pyarrow raises for a damaged file into an `InputError`."""
        try:
            yield
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
            cause = " ".join(str(error).split())[:120].rstrip(".")
            raise self._context.error(f"this Parquet file is damaged or cut short ({cause}). Save it again") from None


def _leaf_fields(fields: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields the path and the type of each field that is not a struct."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaf_fields(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def _to_python(array: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        values = list(map(_bytes_as_text, _to_python(array.dictionary)))
        return [None if index is None else values[index] for index in array.indices.to_pylist()]
    if pa.types.is_timestamp(array.type) or pa.types.is_duration(array.type):
        unit_ns = NS_PER_UNIT[array.type.unit]
        return [None if tick is None else Nanoseconds(tick * unit_ns) for tick in array.view(pa.int64()).to_pylist()]
    if pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type):
        return [None if value is None else str(value) for value in array.to_pylist()]
    return list(array.to_pylist())


def _bytes_as_text(value: Any) -> Any:
    return value.decode(errors="replace") if type(value) is bytes else value
