"""Reads a column of times. The unit of a bare number is never guessed."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import filterfalse, islice
from typing import Any, NamedTuple

import numpy as np

from testbed.config.units import MAX_NS, NS_PER_MS, NS_PER_S
from testbed.errors import InputError
from testbed.workload.traces.cells.date_text import is_time_of_day
from testbed.workload.traces.cells.dates import dates_ns
from testbed.workload.traces.cells.numbers import Exact, is_number, parse_numbers
from testbed.workload.traces.cells.time_units import split_unit
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import CellError, Cells, is_blank
from testbed.workload.workload import Column

NS_PER_UNIT = {"ns": 1, "us": 1000, "ms": NS_PER_MS, "s": NS_PER_S, "min": 60 * NS_PER_S, "h": 3600 * NS_PER_S}
WITH_UNIT = re.compile(rf" *(-?[0-9.,]{{1,40}}) *({'|'.join(NS_PER_UNIT)}) *", re.IGNORECASE | re.ASCII)
# Unix times from 2014 to 2049. The range is narrow so that counters from a machine's start seldom fall in it.
_MIN_EPOCH_NS = 1_400_000_000 * NS_PER_S
_MAX_EPOCH_NS = 2_500_000_000 * NS_PER_S
_CELLS_SAMPLED = 21


class Nanoseconds(int):
    """A time whose unit the file's column types gave."""


class SortedTimes(NamedTuple):
    """Arrivals in order, from 0, and the row that each belongs to."""

    arrival_ns: Column
    rows: Sequence[int]


def times_ns(
    context: ReadContext, cells: Cells, days: Cells | None, delimiter: str, format_unit: str | None
) -> list[int]:
    """Returns each cell's time, from any origin. Raises `InputError` and `CellError`.

    `days` is a column of dates to join to times of day. The first few cells decide how the column is read.
    """
    sample = list(islice(filterfalse(is_blank, cells.values), _CELLS_SAMPLED))
    first = sample[0] if sample else None
    if days is not None and is_time_of_day(first):
        joined = [f"{day} {time}" for day, time in zip(days.values, cells.values, strict=True)]
        return dates_ns(context, Cells(f"{days.name} with {cells.name}", joined, cells.rows))
    if days is not None and "date" in (context.settings.trace_columns or {}):
        raise InputError(f"--trace-columns date= does nothing, since {cells.name} is not a time of day. Leave it out.")
    if isinstance(first, Nanoseconds):
        if None in cells.values:
            raise cells.error(cells.values.index(None), "Every request needs a time")
        return cells.values
    if WITH_UNIT.fullmatch(str(first)):
        return _parse_with_units_ns(cells, delimiter)
    if 2 * sum(map(is_number, sample)) < len(sample):
        return dates_ns(context, cells)
    values = parse_numbers(cells, delimiter, "It must be a number, or every time must be a date and a time of day")
    if len(values) > 1 and all(map(_is_rounded, values)) and len(set(values)) < len(values):
        raise cells.error(0, "A spreadsheet has rounded these times. Save the column with all its digits")
    unit_ns = NS_PER_UNIT[_choose_unit(context, cells.name, values, format_unit)]
    return [round(value * unit_ns) for value in values]


def delays_ns(context: ReadContext, cells: Cells, delimiter: str, format_unit: str | None) -> list[int]:
    """Reads a column of durations with no blank cell. Raises `InputError` and `CellError`."""
    if not cells.values:
        return []
    if isinstance(cells.values[0], Nanoseconds):
        delays = cells.values
    elif WITH_UNIT.fullmatch(str(cells.values[0])):
        delays = _parse_with_units_ns(cells, delimiter)
    else:
        values = parse_numbers(cells, delimiter, "It must be a number, or add --trace-columns delay=none")
        unit = split_unit(cells.name).unit or context.use("trace_time_unit") or format_unit
        if not unit and any(values):
            raise context.error(
                f"nothing says in which unit {cells.name} is. Add --trace-time-unit with s, ms, us or ns"
            )
        delays = [round(value * NS_PER_UNIT[unit or "s"]) for value in values]
    if min(delays) < 0:
        raise cells.error(delays.index(min(delays)), "It must be 0 or more")
    return delays


def sort_by_time(context: ReadContext, times: list[int], rows: Sequence[int]) -> SortedTimes:
    """Sorts rows by their times in nanoseconds. Equal times keep their order."""
    earliest = min(times)
    if max(times) - earliest > MAX_NS:
        raise context.error("its times span over a century. Check the earliest, the latest and --trace-time-unit")
    arrival_ns = np.fromiter((time - earliest for time in times), np.int64, len(times))
    if (np.diff(arrival_ns) >= 0).all():
        return SortedTimes(arrival_ns, rows)
    by_time = np.argsort(arrival_ns, kind="stable")
    return SortedTimes(arrival_ns[by_time], np.array(rows)[by_time].tolist())


def epoch_ns(value: Any) -> int | None:
    """Returns a cell as a Unix time, if it is a number that lies in the range of one."""
    if not is_number(value):
        return None
    try:
        (number,) = parse_numbers(Cells.whole("", [value]), delimiter="", hint="")
    except CellError:
        return None
    unit = _epoch_unit(number, number)
    return round(number * NS_PER_UNIT[unit]) if unit else None


def _parse_with_units_ns(cells: Cells, delimiter: str) -> list[int]:
    hint = "Write every time as a number and its unit, as in 1.5 s"
    amounts = []
    units_ns = []
    for index, value in enumerate(cells.values):
        match = WITH_UNIT.fullmatch(str(value))
        if not match:
            raise cells.error(index, hint)
        amounts.append(match[1])
        units_ns.append(NS_PER_UNIT[match[2].lower()])
    values = parse_numbers(cells._replace(values=amounts), delimiter, hint)
    return [round(value * unit_ns) for value, unit_ns in zip(values, units_ns, strict=True)]


def _is_rounded(value: Exact) -> bool:
    """Whether it is a Unix time that has lost its last digits, as 1.70016E+09 has."""
    return isinstance(value, Decimal) and value >= 10**9 and int(value.as_tuple().exponent) >= 4


def _epoch_unit(smallest: Exact, largest: Exact) -> str | None:
    """Returns the unit in which both numbers are Unix times, if there is one."""
    for unit in ("s", "ms", "us", "ns"):
        unit_ns = NS_PER_UNIT[unit]
        if smallest * unit_ns >= _MIN_EPOCH_NS and largest * unit_ns < _MAX_EPOCH_NS:
            return unit
    return None


def _choose_unit(context: ReadContext, name: str, values: list[Exact], format_unit: str | None) -> str:
    """Returns the unit of bare numbers: the flag's, the name's, the format's, or that of a Unix time."""
    name_unit = split_unit(name).unit
    if given := context.use("trace_time_unit"):
        usual = name_unit or format_unit
        if usual and usual != given:
            context.warnings.append(
                f"{name} is read in {given}, as --trace-time-unit says, and not in its usual {usual}."
            )
        return str(given)
    if name_unit:
        return name_unit
    smallest = min(values)
    largest = max(values)
    epoch_unit = _epoch_unit(smallest, largest)
    if epoch_unit and format_unit and epoch_unit != format_unit:
        raise context.error(
            f"{name} is in {format_unit} in this format, but its values look like Unix times in {epoch_unit}. "
            f"Say which with --trace-time-unit {epoch_unit} or {format_unit}"
        )
    if unit := format_unit or epoch_unit:
        return unit
    raise context.error(
        f"{name} runs from {str(smallest)[:24]} to {str(largest)[:24]}, and nothing says in which unit. "
        "Add --trace-time-unit with s, ms, us or ns"
    )
