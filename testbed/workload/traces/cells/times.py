"""Reads a column of times. The unit of a bare number is never guessed."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from testbed.config.units import MAX_NS, NS_PER_MS, NS_PER_S
from testbed.errors import InputError
from testbed.workload.traces.cells.date_text import is_time_of_day
from testbed.workload.traces.cells.dates import dates_ns
from testbed.workload.traces.cells.numbers import Exact, is_number, parse_numbers
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.rows.roles import split_unit
from testbed.workload.traces.sources.base import CellError, Cells, is_blank
from testbed.workload.workload import Column

NS_PER_UNIT = {"ns": 1, "us": 1000, "ms": NS_PER_MS, "s": NS_PER_S, "min": 60 * NS_PER_S, "h": 3600 * NS_PER_S}
WITH_UNIT = re.compile(rf" *(-?[0-9.,]{{1,40}}) *({'|'.join(NS_PER_UNIT)}) *", re.IGNORECASE | re.ASCII)
# Unix times from 2014 to 2049. The range is narrow so that counters from a machine's start seldom fall in it.
_EPOCH_NS = (1_400_000_000 * NS_PER_S, 2_500_000_000 * NS_PER_S)


class Nanoseconds(int):
    """A time whose unit the file's own types gave."""


def times_ns(
    reading: ReadContext, cells: Cells, days: Cells | None, delimiter: str, format_unit: str | None
) -> list[int]:
    """From any origin. `days` is a column of dates, for times of day. Raises `InputError` and `CellError`."""
    first = list(islice((value for value in cells.values if not is_blank(value)), 21))
    if days is not None and first and is_time_of_day(first[0]):
        both = [f"{day} {time}" for day, time in zip(days.values, cells.values, strict=True)]
        return dates_ns(reading, Cells(f"{days.name} with {cells.name}", both, cells.rows))
    if days is not None and "date" in (reading.settings.trace_columns or {}):
        raise InputError(f"--trace-columns date= does nothing, since {cells.name} is not a time of day. Leave it out.")
    if first and isinstance(first[0], Nanoseconds):
        if None in cells.values:
            raise cells.error(cells.values.index(None), "Every request needs a time")
        return cells.values
    if first and WITH_UNIT.fullmatch(str(first[0])):
        return _with_units(cells, delimiter)
    if 2 * sum(map(is_number, first)) < len(first):
        return dates_ns(reading, cells)
    values = parse_numbers(cells, delimiter, "It must be a number, or every time must be a date and a time of day")
    if len(values) > 1 and all(map(_is_rounded, values)) and len(set(values)) < len(values):
        raise cells.error(0, "A spreadsheet has rounded these times. Save the column with all its digits")
    unit_ns = NS_PER_UNIT[_unit(reading, cells.name, values, format_unit)]
    return [round(value * unit_ns) for value in values]


def delays_ns(reading: ReadContext, cells: Cells, delimiter: str, format_unit: str | None) -> list[int]:
    """Reads a column of durations with no blank cell. Raises `InputError` and `CellError`."""
    if not cells.values:
        return []
    if isinstance(cells.values[0], Nanoseconds):
        delays = cells.values
    elif WITH_UNIT.fullmatch(str(cells.values[0])):
        delays = _with_units(cells, delimiter)
    else:
        values = parse_numbers(cells, delimiter, "It must be a number, or add --trace-columns delay=none")
        unit = split_unit(cells.name)[1] or reading.use("trace_time_unit") or format_unit
        if not unit and any(values):
            raise reading.error(
                f"nothing says in which unit {cells.name} is. Add --trace-time-unit with s, ms, us or ns"
            )
        delays = [round(value * NS_PER_UNIT[unit or "s"]) for value in values]
    if min(delays) < 0:
        raise cells.error(delays.index(min(delays)), "It must be 0 or more")
    return delays


def in_order(reading: ReadContext, times: list[int], rows: Sequence[int]) -> tuple[Column, Sequence[int]]:
    """Arrivals from 0, and the row of each. Equal times keep their order."""
    first = min(times)
    if max(times) - first > MAX_NS:
        raise reading.error("its times span over a century. Check the earliest, the latest and --trace-time-unit")
    arrival_ns = np.fromiter((time - first for time in times), np.int64, len(times))
    if (np.diff(arrival_ns) >= 0).all():
        return arrival_ns, rows
    order = np.argsort(arrival_ns, kind="stable")
    return arrival_ns[order], np.array(rows)[order].tolist()


def _with_units(cells: Cells, delimiter: str) -> list[int]:
    mend = "Write every time as a number and its unit, as in 1.5 s"
    amounts, units_ns = [], []
    for index, value in enumerate(cells.values):
        if not (match := WITH_UNIT.fullmatch(str(value))):
            raise cells.error(index, mend)
        amounts.append(match[1])
        units_ns.append(NS_PER_UNIT[match[2].lower()])
    values = parse_numbers(cells._replace(values=amounts), delimiter, mend)
    return [round(value * unit_ns) for value, unit_ns in zip(values, units_ns, strict=True)]


def _is_rounded(value: Exact) -> bool:
    """As 1.70016E+09 is."""
    return isinstance(value, Decimal) and value >= 10**9 and int(value.as_tuple().exponent) >= 4


def epoch_ns(value: Any) -> int | None:
    """Returns a cell as a Unix time, if it is a number that lies in the range of one."""
    if not is_number(value):
        return None
    try:
        (number,) = parse_numbers(Cells.whole("", [value]), "", "")
    except CellError:
        return None
    unit = _epoch_unit(number, number)
    return round(number * NS_PER_UNIT[unit]) if unit else None


def _epoch_unit(least: Exact, most: Exact) -> str | None:
    for unit in ("s", "ms", "us", "ns"):
        if _EPOCH_NS[0] <= least * NS_PER_UNIT[unit] <= most * NS_PER_UNIT[unit] < _EPOCH_NS[1]:
            return unit
    return None


def _unit(reading: ReadContext, name: str, values: list[Exact], format_unit: str | None) -> str:
    named = split_unit(name)[1]
    if given := reading.use("trace_time_unit"):
        if (own := named or format_unit) and own != given:
            reading.warnings.append(
                f"{name} is read in {given}, as --trace-time-unit says, and not in its usual {own}."
            )
        return str(given)
    if named:
        return named
    least, most = min(values), max(values)
    epoch = _epoch_unit(least, most)
    if epoch and format_unit and epoch != format_unit:
        raise reading.error(
            f"{name} is in {format_unit} in this format, but its values look like Unix times in {epoch}. "
            f"Say which with --trace-time-unit {epoch} or {format_unit}"
        )
    if unit := format_unit or epoch:
        return unit
    raise reading.error(
        f"{name} runs from {str(least)[:24]} to {str(most)[:24]}, and nothing says in which unit. "
        "Add --trace-time-unit with s, ms, us or ns"
    )
