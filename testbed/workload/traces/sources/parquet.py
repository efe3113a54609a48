"""Parquet files as grids. Importing this imports pyarrow."""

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
    kind = "Parquet"
    delimiter = ""

    def __init__(self, reading: ReadContext, content: bytes) -> None:
        self._reading = reading
        with self._guarded():
            self._metadata = metadata = pq.read_metadata(pa.BufferReader(content))
            reading.check_count(metadata.num_rows)
            # By group, since pyarrow aborts the process when asked about a column whose metadata is damaged.
            self._check_size(sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups)))
            leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
            # Text stays a dictionary, since a long value that is repeated would otherwise be spelled out each time.
            texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
            self._file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=texts)
            self._types = dict(_fields(self._file.schema_arrow, ""))
            self.names = list(self._types)

    def columns(self, indices: Sequence[int]) -> list[list[Any]]:
        names = [self.names[index] for index in indices]
        columns: list[list[Any]] = [[] for _ in names]
        size = 0
        with self._guarded():
            for table in self._batches(names):
                # Lists of equal values take next to no room until they are read.
                size += sum(own.nbytes for own in table.columns if pa.types.is_nested(own.type))
                self._check_size(size)
                while any(pa.types.is_struct(field.type) for field in table.schema):
                    table = table.flatten()
                table.validate(full=True)
                for column, name in zip(columns, names, strict=True):
                    for chunk in table[name].chunks:
                        column += _values(chunk)
            if len(set(map(len, columns))) > 1:
                raise ValueError("its columns differ in length")
        return columns

    def sample(self, index: int) -> list[Any]:
        """A value of the column's type stands in, which saves reading it."""
        kind = self._types[self.names[index]]
        if pa.types.is_temporal(kind):
            return [datetime.min if pa.types.is_timestamp(kind) else timedelta()]
        return [0] if pa.types.is_integer(kind) or pa.types.is_floating(kind) else []

    def place(self, row: int) -> str:
        return f"row {row + 1}"

    def _batches(self, names: list[str]) -> Iterator[pa.Table]:
        # Dictionaries inside lists cannot be joined across groups of rows.
        for group in range(self._metadata.num_row_groups):
            for batch in self._file.iter_batches(_ROWS_PER_BATCH, [group], names, use_threads=False):
                yield pa.Table.from_batches([batch])

    def _check_size(self, size: int) -> None:
        if size > MAX_BYTES:
            raise self._reading.error(
                f"it unpacks to over {MAX_BYTES >> 20} MiB, which is the limit. Cut it to the part that you need"
            )

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, OverflowError) as error:
            cause = " ".join(str(error).split())[:120].rstrip(".")
            raise self._reading.error(f"this Parquet file is damaged or cut short ({cause}). Save it again") from None


def _fields(fields: Any, outer: str) -> Iterator[tuple[str, Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _fields(field.type, f"{outer}{field.name}.")
        else:
            yield outer + field.name, field.type


def _values(array: pa.Array) -> list[Any]:
    if pa.types.is_dictionary(array.type):
        values = [each.decode(errors="replace") if type(each) is bytes else each for each in _values(array.dictionary)]
        return [None if index is None else values[index] for index in array.indices.to_pylist()]
    if pa.types.is_timestamp(array.type) or pa.types.is_duration(array.type):
        unit_ns = NS_PER_UNIT[array.type.unit]
        return [None if tick is None else Nanoseconds(tick * unit_ns) for tick in array.view(pa.int64()).to_pylist()]
    if pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type):
        return [None if value is None else str(value) for value in array.to_pylist()]
    return list(array.to_pylist())
