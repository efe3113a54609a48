"""Groups a trace's rows into sessions, and decides when each is due."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from testbed.config.tables import plain_name
from testbed.config.units import MAX_NS
from testbed.workload.traces.cells.numbers import labels, parse_numbers
from testbed.workload.traces.cells.times import delays_ns, in_order, times_ns
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.formats import MOONCAKE, Format
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.sources.base import is_blank
from testbed.workload.workload import Column

# -1 is what our own tables, and many others, write for no session or no parent.
_NOBODY = ("", "-1")


class Schedule(NamedTuple):
    # The file's row for each request. A turn that waits for an answer comes right after the turn that it follows.
    rows: Sequence[int]
    arrival_ns: Column
    pause_ns: Column | None = None


def session_names(columns: Columns) -> list[str] | None:
    """Returns each row's session, or "". Raises `CellError`."""
    if "session" not in columns:
        return None
    names = ["" if name in _NOBODY else name for name in labels(columns["session"])]
    if "parent" not in columns:
        return names
    # The id is then a request's own, and a conversation goes by the id of its first request.
    parents = {name: parent for name, parent in zip(names, labels(columns["parent"]), strict=True) if name}
    roots: dict[str, str] = {}
    for name in names:
        path = {}
        while name not in roots and name not in path and parents.get(name, "") not in _NOBODY:
            path[name] = True
            name = parents[name]
        roots.update(dict.fromkeys([*path, name], roots.get(name, name)))
    return [roots[name] for name in names]


def session_numbers(names: list[str], rows: Sequence[int]) -> Column | None:
    """Numbers the sessions of those rows in order of appearance, with -1 for none."""
    indices = {"": -1}
    column = np.array([indices.setdefault(names[row], len(indices) - 1) for row in rows], dtype=np.int64)
    return column if len(indices) > 1 else None


def schedule(
    reading: ReadContext, columns: Columns, rows: Sequence[int], sessions: list[str] | None, known: Format
) -> Schedule:
    """Puts the usable `rows` in the order in which they are sent. Raises `InputError` and `CellError`.

    A row with a time is due then. A session's later row without one is due its delay after the answer before it.
    """
    has_delays = bool(columns.where("delay", lambda value: not is_blank(value)).any())
    if "time" not in columns:
        waits = sessions is not None or has_delays
    else:
        may_wait = sessions is not None and (has_delays or known.name == MOONCAKE.name)
        waits = may_wait and bool(columns.where("time", is_blank).any())
    if waits:
        return _chained(reading, columns, rows, sessions or [""] * columns.count, known)
    if has_delays:
        reading.warnings.append(
            f"{columns['delay'].name} is not used, since every request has a time. "
            "To send each turn that long after the answer before it, add --trace-columns time=none."
        )
    arrival_ns, order = arrivals(reading, columns.only(rows), known.time_unit)
    if order != range(len(rows)):
        rows = [rows[position] for position in order]
    return Schedule(rows, arrival_ns)


def arrivals(reading: ReadContext, columns: Columns, format_unit: str | None) -> tuple[Column, Sequence[int]]:
    """Returns the rows' times in order, from 0, and the position of the row that has each."""
    positions = range(columns.count)
    if "time" not in columns:
        return np.zeros(columns.count, dtype=np.int64), positions
    days = next(iter(columns.each("date")), None)
    return in_order(reading, times_ns(reading, columns["time"], days, columns.delimiter, format_unit), positions)


def _chained(
    reading: ReadContext, columns: Columns, rows: Sequence[int], sessions: list[str], known: Format
) -> Schedule:
    pauses = _pauses_ns(reading, columns, known)
    has_time = columns.where("time", lambda value: not is_blank(value))
    usable = set(rows)
    # By the row that opens it, the usable rows of each chain of turns. A failed opener still gives the time.
    chains: dict[int, list[int]] = {}
    latest: dict[str, list[int]] = {}
    waited_ns: dict[str, int] = {}
    for row in _in_order_of_turns(columns):
        if has_time[row] or not sessions[row] or sessions[row] not in latest:
            if pauses[row] and "time" not in columns and row in usable and not reading.ignores("time"):
                advice = "Give the row a time or an earlier turn in its session, or add --trace-columns delay=none"
                raise columns["delay"].error(row, f"It counts from the answer before, and there is none. {advice}")
            chains[row] = latest[sessions[row]] = []
            waited_ns[sessions[row]] = 0
        else:
            # A turn that is left out still took its pause.
            pauses[row] += waited_ns[sessions[row]]
            waited_ns[sessions[row]] = 0 if row in usable else pauses[row]
        if row in usable:
            latest[sessions[row]].append(row)
    openers = sorted(row for row, chain in chains.items() if chain)
    starts_ns, order = arrivals(reading, columns.only(openers), known.time_unit)
    ordered = [chains[openers[position]] for position in order]
    sent = [row for chain in ordered for row in chain]
    if len(sent) == len(ordered):
        return Schedule(sent, starts_ns)
    pause_ns = [pauses[row] if turn else -1 for chain in ordered for turn, row in enumerate(chain)]
    if sum(pause_ns) > MAX_NS:
        raise reading.error("its delays add up to over a century. Check the longest, and their unit")
    reading.warnings.append(
        "A session's later turns wait for the answer before them. Each prompt has the length that its row gives, "
        "as in Dynamo; the conversation's history is not added to it, as it is in AIPerf."
    )
    return Schedule(sent, np.repeat(starts_ns, list(map(len, ordered))), np.array(pause_ns, dtype=np.int64))


def _pauses_ns(reading: ReadContext, columns: Columns, known: Format) -> list[int]:
    pauses = [0] * columns.count
    for cells in columns.each("delay"):
        given = cells.only([row for row, value in enumerate(cells.values) if not is_blank(value)])
        # Of the published formats, only Mooncake's says in which unit a delay is.
        unit = known.time_unit if known.name == MOONCAKE.name and plain_name(cells.name) == "delay" else None
        for row, pause_ns in zip(given.rows, delays_ns(reading, given, columns.delimiter, unit), strict=True):
            pauses[row] += pause_ns
    return pauses


def _in_order_of_turns(columns: Columns) -> Sequence[int]:
    if "turn" not in columns:
        return range(columns.count)
    advice = "It must be a number. To take turns in the file's order, add --trace-columns turn=none"
    turns = parse_numbers(columns["turn"].filled(0), columns.delimiter, advice, whole=True)
    return sorted(range(columns.count), key=turns.__getitem__)
