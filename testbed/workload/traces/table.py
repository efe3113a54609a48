"""Makes requests of a grid with a row for each: Azure, Mooncake, BurstGPT, or anyone's own table."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np

from testbed.config.tables import plain
from testbed.config.units import MAX_NS, NS_PER_S
from testbed.workload.trace import Trace
from testbed.workload.traces.grid import Cells, Grid, is_blank, shown
from testbed.workload.traces.hash_ids import read_prefixes
from testbed.workload.traces.names import TEXT_ROLES
from testbed.workload.traces.numbers import is_number, labels, token_counts, whole_numbers
from testbed.workload.traces.reading import Reading, counted
from testbed.workload.traces.text import TokenCounter
from testbed.workload.traces.times import times_ns
from testbed.workload.workload import Column, Workload

_UNNAMED_TENANT = "default"
_MOST_PRIORITY = 1 << 31


class _Format(NamedTuple):
    name: str
    time_unit: str | None = None
    tokens_per_id: int | None = None


_MOONCAKE = _Format("Mooncake", "ms", 512)
_BURSTGPT = _Format("BurstGPT", "s")
# By the plain names of the time, the input and the output.
_FORMATS = {
    ("timestamp", "contexttokens", "generatedtokens"): _Format("Azure"),
    ("timestamp", "inputlength", "outputlength"): _MOONCAKE,
    ("timestamp", "requesttokens", "responsetokens"): _BURSTGPT,
}


def read_table(reading: Reading, grid: Grid, roles: dict[str, int]) -> Trace:
    """Raises `InputError` and `CellError`."""
    known = _format(grid, roles)
    values = grid.columns(list(roles.values()))
    cells = {role: Cells.whole(grid.names[roles[role]], own) for role, own in zip(roles, values, strict=True)}
    counter = TokenCounter(reading)
    inputs, outputs = (_lengths(reading, grid, cells, role, counter) for role in TEXT_ROLES)
    failed = " BurstGPT records failed requests so." if known is _BURSTGPT else ""
    rows = usable_rows(reading, (inputs > 0) & (outputs > 0), f"with no input or no output tokens.{failed}")
    if "time" in cells:
        days = cells["date"].only(rows) if "date" in cells else None
        times = times_ns(reading, cells["time"].only(rows), days, grid.delimiter, known.time_unit)
        arrival_ns, rows = in_order(reading, times, rows)
        if known is not _MOONCAKE:
            _warn_of_ties(reading, arrival_ns)
    else:
        arrival_ns = np.zeros(len(rows), dtype=np.int64)
        _warn_of_unmapped_times(reading, grid, roles)
    own = {role: cells[role].only(rows) for role in ("tenant", "priority", "session", "hash_ids") if role in cells}
    kept = np.array(rows)
    inputs, outputs = inputs[kept], outputs[kept]
    tenant, tenant_names = tenants(_one_spelling(reading, own["tenant"])) if "tenant" in own else (None, ())
    ids_size = known.tokens_per_id if "hash_ids" in own and plain(own["hash_ids"].name) == "hashids" else None
    workload = Workload(
        arrival_ns,
        inputs,
        outputs,
        priority=_priorities(own["priority"], grid.delimiter) if "priority" in own else None,
        prefixes=read_prefixes(reading, own["hash_ids"], inputs, ids_size) if "hash_ids" in own else None,
        session=_sessions(own["session"]) if "session" in own else None,
        tenant=tenant,
        tenant_names=tenant_names,
    )
    return Trace(workload, known.name, timed="time" in cells)


def usable_rows(reading: Reading, usable: np.ndarray, why_not: str) -> Sequence[int]:
    """Counts the others in a warning. Raises `InputError` if none is left."""
    if not usable.any():
        raise reading.fault(f"it holds no requests{' with both input and output tokens' if len(usable) else ''}")
    if usable.all():
        return range(len(usable))
    reading.warnings.append(f"Left out {int((~usable).sum()):,} of the trace's {len(usable):,} requests, {why_not}")
    return np.flatnonzero(usable).tolist()


def in_order(reading: Reading, times: list[int], rows: Sequence[int]) -> tuple[Column, Sequence[int]]:
    """Arrivals from 0, and the row of each. Equal times keep their order."""
    first = min(times)
    if max(times) - first > MAX_NS:
        raise reading.fault("its times span over a century. Check the earliest, the latest and --trace-time-unit")
    arrival_ns = np.fromiter((time - first for time in times), np.int64, len(times))
    if (np.diff(arrival_ns) >= 0).all():
        return arrival_ns, rows
    order = np.argsort(arrival_ns, kind="stable")
    return arrival_ns[order], np.array(rows)[order].tolist()


def tenants(names: list[str]) -> tuple[Column | None, tuple[str, ...]]:
    """Numbered in order of first arrival."""
    if not any(names):
        return None, ()
    indices: dict[str, int] = {}
    column = np.array([indices.setdefault(name or _UNNAMED_TENANT, len(indices)) for name in names], dtype=np.int64)
    # JSON can spell half of a surrogate pair, which could be neither printed nor stored.
    return column, tuple(name.encode(errors="backslashreplace").decode() for name in indices)


def _one_spelling(reading: Reading, cells: Cells) -> list[str]:
    """Names that differ only in letter case or in how Unicode spells them take the first one's form."""
    names = labels(cells)
    firsts: dict[str, str] = {}
    forms = {name: unicodedata.normalize("NFKC", name) for name in dict.fromkeys(names)}
    spelling = {name: firsts.setdefault(form.casefold(), form) for name, form in forms.items()}
    if other := next((name for name, form in forms.items() if spelling[name] != form), None):
        reading.warnings.append(
            f"Tenants that differ only in letter case, as {shown(spelling[other])} and {shown(other)} do, count as one."
        )
    return [spelling[name] for name in names]


def _format(grid: Grid, roles: dict[str, int]) -> _Format:
    time, inputs, outputs = (plain(grid.names[roles[role]]) if role in roles else "" for role in ("time", *TEXT_ROLES))
    known = _FORMATS.get((time, inputs, outputs))
    names = set(map(plain, grid.names))
    # Anyone's table may have those three names, and times in another unit.
    if known is _MOONCAKE and not ("hash_ids" in roles or "hashids" in names or _is_bare_json(grid)):
        known = None
    if known is _BURSTGPT and not names & {"logtype", "totaltokens"}:
        known = None
    return known or _Format(f"{grid.kind} table")


def _is_bare_json(grid: Grid) -> bool:
    return grid.kind.startswith("JSON") and len(grid.names) == 3


def _lengths(reading: Reading, grid: Grid, cells: dict[str, Cells], role: str, counter: TokenCounter) -> Column:
    if role in cells:
        return token_counts(cells[role], grid.delimiter)
    own = cells[TEXT_ROLES[role]]
    if TEXT_ROLES[role] not in map(str.lower, reading.settings.trace_columns or {}):
        # A column called `prompt` or `output` may hold either the text or its length.
        first = [value for value in own.values[:100] if not is_blank(value)]
        if 2 * sum(map(is_number, first)) >= len(first):
            return token_counts(own, grid.delimiter)
    for index, value in enumerate(own.values):
        if isinstance(value, list | dict):
            raise own.fault(index, f"It must be text. Or name a column of counts with --trace-columns {role}=NAME")
    return counter.count(["" if is_blank(value) else str(value) for value in own.values])


def _priorities(cells: Cells, delimiter: str) -> Column:
    filled = cells._replace(values=[0 if is_blank(value) else value for value in cells.values])
    mend = "It must be a whole number. To do without priorities, add --trace-columns priority=none"
    return whole_numbers(filled, delimiter, -_MOST_PRIORITY, _MOST_PRIORITY, mend)


def _sessions(cells: Cells) -> Column | None:
    # -1 is what our own tables, and many others, write for no session.
    indices = {"": -1, "-1": -1}
    column = np.array([indices.setdefault(name, len(indices) - 2) for name in labels(cells)], dtype=np.int64)
    return column if len(indices) > 2 else None


def _warn_of_ties(reading: Reading, arrival_ns: Column) -> None:
    if not (arrival_ns % NS_PER_S).any() and (ties := int((np.diff(arrival_ns) == 0).sum())):
        reading.warnings.append(
            f"The trace's times are whole seconds, with {counted(ties, 'request')} in the same second as the one "
            "before. Those arrive together, in the file's order."
        )


def _warn_of_unmapped_times(reading: Reading, grid: Grid, roles: dict[str, int]) -> None:
    if "time" in map(str.lower, reading.settings.trace_columns or {}):
        return
    dated, numbered = [], []
    for index, name in enumerate(grid.names):
        if index in roles.values() or not name or re.search(r"(?i)token|(\b|_)(id|index)$", name):
            continue
        first = next((value for value in grid.sample(index) if not is_blank(value)), None)
        if isinstance(first, datetime | timedelta) or (isinstance(first, str) and re.search(r"\d:\d\d", first[:40])):
            dated.append(name[:40])
        elif is_number(first):
            numbered.append(name[:40])
    if names := (dated + numbered)[:5]:
        reading.warnings.append(
            f"No column is recognised as the time, so the trace gives only lengths. If it is {' or '.join(names)}, "
            f"say so, as in --trace-columns 'time={names[0]}'."
        )
