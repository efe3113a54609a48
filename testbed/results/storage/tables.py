"""Records as Arrow tables, in the form in which they are stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from testbed.config.units import NS_PER_MS
from testbed.results.records import ENDINGS, Records, Table, WorkloadInfo, latencies_ns
from testbed.results.storage.outline import FROM_ROWS, outline

TABLES = ("requests", "steps", "gaps", "replicas")
# Only a run against a URL has this one.
SAMPLES = "server"
# And only a long run this one.
OUTLINE = "outline"


def tables_of(records: Records) -> list[str]:
    return [*TABLES, *[SAMPLES] * (records.samples is not None), *[OUTLINE] * (len(records.steps["steps"]) > FROM_ROWS)]


def arrow_table(records: Records, name: str, rows: slice = slice(None)) -> pa.Table:
    if name == "gaps":
        columns = {"gap_ns": _array(records.gaps.values[rows]), "count": _array(records.gaps.counts[rows])}
    elif name == "replicas":
        periods = records.periods[rows]
        columns = {"state": _labels([period.state for period in periods], np.arange(len(periods)))}
        for column in ("replica", "start_ns", "end_ns"):
            columns[column] = _array(np.array([getattr(period, column) for period in periods], dtype=np.int64))
    elif name == SAMPLES:
        samples = records.samples or {}
        columns = {column: _array(values[rows], ~np.isnan(values[rows])) for column, values in samples.items()}
    elif name == OUTLINE:
        columns = {column: _array(values) for column, values in outline(records.steps, rows, records.end_ns).items()}
    elif name == "steps":
        columns = {column: _array(values[rows]) for column, values in records.steps.items()}
    else:
        requests = {column: values[rows] for column, values in records.requests.items()}
        statuses, reasons = zip(*ENDINGS, strict=True)
        columns = {column: _array(requests[column]) for column in ("id", "replica")}
        columns["status"] = _labels(statuses, requests["ending"])
        columns["reason"] = _labels(reasons, requests["ending"])
        for column in ("input_tokens", "output_tokens", "cached_tokens", "preemptions", "attempts"):
            columns[column] = _array(requests[column])
        for column in ("due_ns", "sent_ns", "admitted_ns", "first_token_ns", "finish_ns", "max_gap_ns"):
            columns[column] = _array(requests[column], requests[column] >= 0)
        for metric, values in latencies_ns(requests).items():
            columns[f"{metric}_ms"] = _array(values / NS_PER_MS, ~np.isnan(values))
        columns["good"] = pa.Array.from_buffers(pa.bool_(), len(requests["good"]), [None, _bits(requests["good"])])
        for column in records.asked.unknown:
            columns[column] = pa.nulls(len(requests["id"]), pa.int64())
        columns |= _asked_columns(records.asked, requests, rows)
    return pa.Table.from_arrays(list(columns.values()), names=list(columns))


def _asked_columns(asked: WorkloadInfo, requests: Table, rows: slice) -> dict[str, pa.Array]:
    """All that it takes to send the same requests again."""
    count = len(requests["id"])
    columns = {"wanted_tokens": _array(requests.get("wanted_tokens", requests["output_tokens"]))}
    columns["priority"] = _array(requests.get("priority", np.zeros(count, dtype=np.int64)))
    for column in ("session", "pause_ns"):
        values = requests.get(column, np.full(count, -1))
        columns[column] = _array(values, values >= 0)
    names = [name for name, _ in asked.tenants]
    columns["tenant"] = _labels(names, requests["tenant"]) if names else pa.nulls(count, pa.string())
    if "max_tokens" in requests:
        columns["max_tokens"] = _array(requests["max_tokens"])
    if "adapter" in requests:
        columns["adapter"] = _labels(asked.adapter_names, requests["adapter"])
    prefixes = asked.prefixes[: len(asked.columns["due_ns"])][rows] if asked.prefixes else [()] * count
    offsets = _array(np.cumsum([0, *map(len, prefixes)]), integers=np.int32)
    segments = np.array([value for prefix in prefixes for segment in prefix for value in segment], dtype=np.int64)
    for index, column in enumerate(("prefix_ends", "prefix_ids")):
        values = _array(segments[index::2])
        columns[column] = pa.Array.from_buffers(pa.list_(pa.int64()), count, offsets.buffers(), children=[values])
    return columns


def _array(values: NDArray[Any], valid: NDArray[np.bool_] | None = None, integers: type = np.int64) -> pa.Array:
    """`pyarrow.array` would import pandas, which takes longer than a small simulation."""
    # Arithmetic on narrow integers would overflow in silence for whoever reads the table.
    values = values.astype(integers) if values.dtype.kind == "i" else values
    buffers = [None if valid is None else _bits(valid), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _labels(labels: Sequence[str], indices: NDArray[np.int64]) -> pa.Array:
    code_of = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    encoded = [label.encode(errors="replace") for label in code_of]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    codes = np.array([code_of[label] for label in labels], dtype=np.int32)[indices]
    return pa.DictionaryArray.from_arrays(
        _array(codes, integers=np.int32), pa.Array.from_buffers(pa.string(), len(encoded), buffers)
    )
