"""Records as Arrow tables, in the form in which they are stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from testbed.config.units import NS_PER_MS
from testbed.results.records import ENDINGS, Records, latencies_ns

TABLES = ("requests", "steps", "gaps")


def arrow_table(records: Records, name: str, rows: slice = slice(None)) -> pa.Table:
    if name == "gaps":
        columns = {"gap_ns": _array(records.gaps.values[rows]), "count": _array(records.gaps.counts[rows])}
    elif name == "steps":
        columns = {column: _array(values[rows]) for column, values in records.steps.items()}
    else:
        requests = {column: values[rows] for column, values in records.requests.items()}
        statuses, reasons = zip(*ENDINGS, strict=True)
        columns = {column: _array(requests[column]) for column in ("id", "replica")}
        columns["status"] = _labels(statuses, requests["ending"])
        columns["reason"] = _labels(reasons, requests["ending"])
        for column in ("input_tokens", "output_tokens", "cached_tokens", "preemptions"):
            columns[column] = _array(requests[column])
        for column in ("due_ns", "sent_ns", "admitted_ns", "first_token_ns", "finish_ns", "max_gap_ns"):
            columns[column] = _array(requests[column], requests[column] >= 0)
        for metric, values in latencies_ns(requests).items():
            columns[f"{metric}_ms"] = _array(values / NS_PER_MS, ~np.isnan(values))
        columns["good"] = pa.Array.from_buffers(pa.bool_(), len(requests["good"]), [None, _bits(requests["good"])])
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def _array(values: NDArray[Any], valid: NDArray[np.bool_] | None = None, integers: type = np.int64) -> pa.Array:
    """`pyarrow.array` would import pandas, which takes longer than a small simulation."""
    # Arithmetic on narrow integers would overflow in silence for whoever reads the table.
    values = values.astype(integers) if values.dtype.kind == "i" else values
    buffers = [None if valid is None else _bits(valid), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _labels(labels: Sequence[str], indices: NDArray[np.int64]) -> pa.Array:
    distinct = list(dict.fromkeys(labels))
    offsets = np.cumsum([0, *map(len, distinct)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer("".join(distinct).encode("ascii"))]
    codes = np.array([distinct.index(label) for label in labels], dtype=np.int8)[indices]
    return pa.DictionaryArray.from_arrays(
        _array(codes, integers=np.int8), pa.Array.from_buffers(pa.string(), len(distinct), buffers)
    )
