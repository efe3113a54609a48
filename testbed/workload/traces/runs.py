"""Reads the requests of a stored run, to send them again."""

import json
import os
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.config.tables import read_bytes
from testbed.config.units import MAX_NS
from testbed.workload.trace import Trace
from testbed.workload.traces.cells.numbers import labels, whole_numbers
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.rows.attributes import adapters, tenants
from testbed.workload.traces.sources.base import CellError, Cells, TableSource
from testbed.workload.workload import Column, Prefix, Workload

# The newest format of a run that this can read. `testbed.results`, which writes it, may not be imported here.
FORMAT_VERSION = 1
INFO = "run.json"
_REQUESTS = "requests.parquet"
_INT64 = (1 << 63) - 1
# Each column's bounds, and what a null stands for.
_NUMBERS = {
    "due_ns": (0, MAX_NS, None),
    "input_tokens": (1, MAX_TOKENS, None),
    "wanted_tokens": (1, MAX_TOKENS, None),
    "priority": (-_INT64, _INT64, 0),
    "session": (-1, _INT64, -1),
    "pause_ns": (-1, MAX_NS, -1),
}
_COLUMNS = (*_NUMBERS, "tenant", "prefix_ends", "prefix_ids")
# Only a run that used them has these.
_OPTIONAL_COLUMNS = ("max_tokens", "adapter")
_DAMAGED = "The run is damaged, so make it again"


def is_folder(path: Path) -> bool:
    # `Path.is_dir` raises for a name that is too long or may not be looked at.
    return os.path.isdir(path)  # noqa: PTH112


def is_info(record: dict[str, Any]) -> bool:
    return "format_version" in record and ("backend" in record or "config" in record)


def is_requests(grid: TableSource) -> bool:
    return set(_COLUMNS) <= set(grid.names)


def read_beside(reading: ReadContext) -> tuple[Trace, bytes]:
    """For a file that describes a run."""
    if reading.path.name != INFO:
        raise reading.error("it is a copy of a run's run.json, which holds no requests. Give the run's folder")
    return read_folder(reading, reading.path.parent)


def read_folder(reading: ReadContext, folder: Path) -> tuple[Trace, bytes]:
    """Also returns the bytes of the table. Raises `InputError`."""
    from testbed.workload.traces.sources.parquet import ParquetSource

    info = _read_info(reading, folder)
    if not os.path.lexists(folder / _REQUESTS):
        raise reading.error(f"it has no {_REQUESTS}. Give a trace's file, or the whole folder of one run")
    content, stored = read_bytes(folder / _REQUESTS, "--trace")
    grid = ParquetSource(reading, content)
    if missing := [name for name in _COLUMNS if name not in grid.names]:
        raise reading.error(f"its {_REQUESTS} has no column {missing[0]}, which a replay needs. Make the run again")
    return _replay(reading, grid, info), stored


def read_requests(reading: ReadContext, grid: TableSource) -> Trace:
    """For a run's table, which may have been copied out of its folder. Raises `InputError`."""
    info = _read_info(reading, reading.path.parent) if reading.path.name == _REQUESTS else {}
    return _replay(reading, grid, info)


def _read_info(reading: ReadContext, folder: Path) -> dict[str, Any]:
    """Returns the run's description, or nothing if the folder has none. Raises `InputError`."""
    if not os.path.lexists(folder / INFO):
        return {}
    content, _ = read_bytes(folder / INFO, "--trace")
    try:
        info = json.loads(content)
        version = info["format_version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        version = None
    if type(version) is not int:
        raise reading.error(f"its {INFO} has no format_version that can be read. {_DAMAGED}")
    if version > FORMAT_VERSION:
        raise reading.error(f"the run has format {version}, from a newer release. Upgrade testbed")
    return dict(info)


def _replay(reading: ReadContext, grid: TableSource, info: dict[str, Any]) -> Trace:
    names = [*_COLUMNS, *(name for name in _OPTIONAL_COLUMNS if name in grid.names)]
    values = grid.columns([grid.names.index(name) for name in names])
    if not values[0]:
        raise reading.error("it holds no requests")
    cells = {name: Cells.whole(name, own) for name, own in zip(names, values, strict=True)}
    config = _section(info, "config")
    # The table of an earlier release has no column for the limit.
    if "max_tokens" not in cells and config.get("max_tokens"):
        cells["max_tokens"] = Cells.whole("max_tokens", [config["max_tokens"]] * len(values[0]))
    try:
        workload = _workload(cells)
    except CellError as error:
        raise reading.error(error.cause, grid.place(error.row)) from None
    concurrency = config.get("max_concurrency")
    if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
        raise reading.error(f"its max_concurrency is {concurrency!r:.40}, where a count belongs")
    # A closed loop's times follow from that server's speed, and are no part of the traffic.
    if concurrency and _section(info, "summary").get("request_rate") is None:
        workload = replace(workload, arrival_ns=np.zeros_like(workload.arrival_ns))
    # Requests that all came at once can be given any rate.
    timed = bool(workload.arrival_ns[-1])
    in_batches = config.get("in_batches") is True
    return Trace(workload, "testbed run", timed, max_concurrency=concurrency, in_batches=in_batches)


def _section(info: dict[str, Any], key: str) -> dict[str, Any]:
    section = info.get(key)
    return section if isinstance(section, dict) else {}


def _workload(cells: dict[str, Cells]) -> Workload:
    columns: dict[str, Column] = {}
    for name, (least, most, null) in _NUMBERS.items():
        filled = Cells.whole(name, [null if value is None else value for value in cells[name].values])
        columns[name] = whole_numbers(filled, "", least, most, _DAMAGED)
    opens = columns["pause_ns"] < 0
    if not opens[0]:
        raise cells["pause_ns"].error(0, "The first request follows no other, so start at a conversation's first turn")
    # When a later turn was due depended on how fast the answers came, so it takes its opener's time.
    due_ns = columns["due_ns"][opens][np.cumsum(opens) - 1]
    order = np.argsort(due_ns, kind="stable")
    columns = {name: column[order] for name, column in columns.items()}
    rows = order.tolist()
    tenant, tenant_names = tenants(labels(cells["tenant"].only(rows)))
    adapter, adapter_names = adapters(labels(cells["adapter"].only(rows)) if "adapter" in cells else [])
    max_tokens = None
    if "max_tokens" in cells:
        limits = whole_numbers(cells["max_tokens"].only(rows), "", 1, MAX_TOKENS, _DAMAGED)
        max_tokens = np.maximum(limits, columns["wanted_tokens"])
    prefixes = [_prefix(cells["prefix_ends"], cells["prefix_ids"], row) for row in rows]
    return Workload(
        due_ns[order] - due_ns.min(),
        columns["input_tokens"],
        columns["wanted_tokens"],
        max_tokens=max_tokens,
        priority=columns["priority"] if columns["priority"].any() else None,
        prefixes=prefixes if any(prefixes) else None,
        session=columns["session"] if (columns["session"] >= 0).any() else None,
        pause_ns=None if opens.all() else columns["pause_ns"],
        tenant=tenant,
        tenant_names=tenant_names,
        adapter=adapter,
        adapter_names=adapter_names,
    )


def _prefix(all_ends: Cells, all_ids: Cells, row: int) -> Prefix:
    ends, ids = all_ends.values[row], all_ids.values[row]
    if not ends and not ids:
        return ()
    if not (
        isinstance(ends, list)
        and isinstance(ids, list)
        and len(ends) == len(ids)
        and set(map(type, ends + ids)) == {int}
        and max(ends + ids) <= _INT64
        and all(earlier <= later for earlier, later in pairwise([0, *ends]))
    ):
        raise all_ends.error(row, f"It must rise, and match prefix_ids. {_DAMAGED}")
    return tuple(zip(ends, ids, strict=True))
