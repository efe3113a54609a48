"""Reads a column of dates with times of day. The order of day and month, and the time zone, are never guessed."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from typing import Any

from testbed.config.units import NS_PER_S
from testbed.workload.traces.cells.date_text import DateText, parse_date, split_timestamp
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import CellError, Cells

_NS_PER_DAY = 86_400 * NS_PER_S
_TIMESTAMP_HINT = "Write it as in 2023-11-16 18:15:46.68"
_DATE_HINT = "Write it as in 2026-03-14"
_ORDER_UNKNOWN = "No row shows whether the day or the month comes first"


def dates_ns(context: ReadContext, cells: Cells) -> list[int]:
    """Returns each cell's time, to the microsecond and from any origin. Raises `InputError` and `CellError`."""
    iso_times_ns = _parse_iso_ns(cells.values)
    if iso_times_ns is not None:
        return iso_times_ns
    dates, times_ns = _split_column(cells)
    if not dates:
        _check_same_day(cells, times_ns)
        return times_ns
    midnights_ns = _midnights_ns(context, cells, dates)
    return [midnights_ns[written] + time_ns for written, time_ns in zip(dates, times_ns, strict=True)]


def calendar_days(cells: Cells) -> list[date | CellError]:
    """Reads each cell's date, with or without a time of day. A cell that cannot be read gives the reason."""
    dates: list[DateText | None] = []
    for value in cells.values:
        try:
            dates.append(split_timestamp(value).date)
        except ValueError:
            dates.append(None)
    order = _evident_order(filter(None, dates))
    days: list[date | CellError] = []
    for index, written in enumerate(dates):
        if written is None:
            days.append(cells.error(index, _DATE_HINT))
        elif written.is_ambiguous and not order:
            days.append(cells.error(index, f"{_ORDER_UNKNOWN}. {_DATE_HINT}"))
        else:
            days.append(parse_date(written, order) or cells.error(index, f"There is no such date. {_DATE_HINT}"))
    return days


def _parse_iso_ns(values: list[Any]) -> list[int] | None:
    """Parses a column quickly if it is all ISO 8601, and all with a zone or all without. Otherwise returns None."""
    parse = datetime.fromisoformat
    microsecond = timedelta(microseconds=1)
    try:
        # Shorter ones are a bare date, or a number that could pass for one.
        if min(map(len, values)) < 15:
            return None
        origin = datetime(1970, 1, 1, tzinfo=UTC if parse(values[0]).tzinfo else None)
        return [(parse(value) - origin) // microsecond * 1000 for value in values]
    except (ValueError, TypeError, OverflowError):
        return None


def _split_column(cells: Cells) -> tuple[list[DateText], list[int]]:
    """Returns the cells' dates, which is no dates for bare times of day, and their times since midnight."""
    dates: list[DateText] = []
    times_ns: list[int] = []
    first_index_by_zone: dict[str, int] = {}
    has_time_of_day = False
    for index, value in enumerate(cells.values):
        try:
            written, time_ns, zone = split_timestamp(value)
        except ValueError as error:
            raise cells.error(index, f"{error}{_TIMESTAMP_HINT}") from None
        if index and bool(written) != bool(dates):
            raise cells.error(index, "Either every time has a date, or none has")
        if written:
            dates.append(written)
        times_ns.append(time_ns or 0)
        has_time_of_day |= time_ns is not None
        first_index_by_zone.setdefault(zone, index)
    if not has_time_of_day:
        hint = f"{_TIMESTAMP_HINT}, or do without times with --trace-columns time=none"
        raise cells.error(0, f"It has no time of day. {hint}")
    _check_zones(cells, first_index_by_zone)
    return dates, times_ns


def _check_zones(cells: Cells, first_index_by_zone: dict[str, int]) -> None:
    """Refuses several zones unless all are known. One zone throughout moves no request against another."""
    zones = set(first_index_by_zone)
    if len(zones) > 1 and zones not in ({"utc", "offset"}, {"utc", ""}):
        index = sorted(first_index_by_zone.values())[1]
        raise cells.error(index, "Its time zone is not that of the rows above. Give each an offset such as +01:00")


def _check_same_day(cells: Cells, times_ns: list[int]) -> None:
    """Refuses times of day that seem to pass midnight."""
    for index, (earlier_ns, later_ns) in enumerate(pairwise(times_ns), 1):
        if earlier_ns - later_ns > _NS_PER_DAY // 2:
            raise cells.error(index, f"It has no date, and may be on the next day. {_TIMESTAMP_HINT}")


def _midnights_ns(context: ReadContext, cells: Cells, dates: list[DateText]) -> dict[DateText, int]:
    """Returns when each distinct date begins."""
    first_index_by_date: dict[DateText, int] = {}
    for index, written in enumerate(dates):
        first_index_by_date.setdefault(written, index)
    order = _day_month_order(context, cells, first_index_by_date)
    if not context.settings.trace_date_order:
        _check_short_years(cells, first_index_by_date)
    midnights_ns = {}
    for written, index in first_index_by_date.items():
        if day := parse_date(written, order):
            midnights_ns[written] = day.toordinal() * _NS_PER_DAY
        elif written.day_and_month:
            hint = "Correct it, or set --trace-date-order"
            raise cells.error(index, f"There is no such date in the order {order}. {hint}")
        else:
            raise cells.error(index, f"There is no such date. {_TIMESTAMP_HINT}")
    return midnights_ns


def _check_short_years(cells: Cells, first_index_by_date: dict[DateText, int]) -> None:
    """Refuses two-digit years that differ, since in 23-11-16 and 23-11-17 the last number may be the day."""
    index_by_year = {
        written.trailing_year: index
        for written, index in first_index_by_date.items()
        if len(written.trailing_year) == 2
    }
    if len(index_by_year) > 1:
        index = max(index_by_year.values())
        raise cells.error(index, f"Its year could be the first number or the last. {_TIMESTAMP_HINT}")


def _day_month_order(context: ReadContext, cells: Cells, first_index_by_date: dict[DateText, int]) -> str | None:
    """Returns "dmy" or "mdy", or None if no date depends on it. Raises `CellError` if nothing settles it."""
    if not any(written.day_and_month for written in first_index_by_date):
        return None
    if order := context.use("trace_date_order") or _evident_order(first_index_by_date):
        return str(order)
    for written, index in first_index_by_date.items():
        if written.is_ambiguous:
            raise cells.error(index, f"{_ORDER_UNKNOWN}. Add --trace-date-order dmy or mdy")
    return "mdy"


def _evident_order(dates: Iterable[DateText]) -> str | None:
    """Returns the order shown by the first date whose day is above 12."""
    for written in dates:
        first, second = written.day_and_month or (0, 0)
        if first > 12:
            return "dmy"
        if second > 12:
            return "mdy"
    return None
