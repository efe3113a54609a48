"""Reads a column of dates with times of day, in the spellings that logs and spreadsheets use."""

import re
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from testbed.config.units import NS_PER_S
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import CellError, Cells

_DAY_NS = 86_400 * NS_PER_S
_MEND = "Write it as in 2023-11-16 18:15:46.68"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_OF = {name[:size]: at for at, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, 9)}
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_FILLERS = {name[:size] for name in _WEEKDAYS.split() for size in (3, 4, 5, 9)}
_FILLERS |= {"t", "at", "of", "st", "nd", "rd", "th", "年", "月", "日"}
_CLOCK = re.compile(
    # Web servers put a colon between the year and the hour.
    r"(?:(?<![0-9:])|(?<=/[0-9]{4}:))([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:[.,]([0-9]+))?)?(?![0-9:]|[.,][0-9])"
    r"\s*(?:([ap])\.?\s?m\b\.?)?\s*(z\b|[a-z]{1,3}[tc]\b)?\s*(?:([+-])([0-9]{1,2}):?([0-9]{2})?(?: [a-z]{3,4}$)?)?"
)


class _Day(NamedTuple):
    """If `either`, the file may mean `month` as the day and `day` as the month."""

    year: int
    month: int
    day: int
    either: bool = False
    short_year: bool = False

    def as_date(self, order: str | None) -> date:
        """Raises `ValueError` if there is no such date."""
        if self.either and order == "dmy":
            return date(self.year, self.day, self.month)
        return date(self.year, self.month, self.day)


def is_time_of_day(value: Any) -> bool:
    return isinstance(value, str) and bool(_CLOCK.fullmatch(value.strip().lower()))


def dates_ns(reading: ReadContext, cells: Cells) -> list[int]:
    """To the microsecond. Raises `InputError` and `CellError`."""
    if (times := _iso_ns(cells.values)) is not None:
        return times
    days: list[_Day | None] = []
    times, zones, has_clock = [], dict[str, int](), False
    for index, value in enumerate(cells.values):
        try:
            day, clock_ns, zone = _parts(value)
        except ValueError as error:
            raise cells.error(index, f"{error}{_MEND}") from None
        if days and (day is None) != (days[0] is None):
            raise cells.error(index, "Either every time has a date, or none has")
        days.append(day)
        times.append(clock_ns or 0)
        has_clock |= clock_ns is not None
        zones.setdefault(zone, index)
    if not has_clock:
        raise cells.error(0, f"It has no time of day. {_MEND}, or do without times with --trace-columns time=none")
    _check_zones(cells, zones)
    if days[0] is None:
        for index, (earlier, later) in enumerate(pairwise(times), 1):
            if earlier - later > _DAY_NS // 2:
                raise cells.error(index, f"It has no date, and may be on the next day. {_MEND}")
        return times
    starts = _starts_ns(reading, cells, days)
    return [starts[day] + time for day, time in zip(days, times, strict=True)]


def calendar_days(cells: Cells) -> list[date | CellError]:
    """Reads each cell's date, with or without a time of day. A cell that cannot be read gives the reason."""
    advice = "Write it as in 2026-03-14"
    days: list[_Day | None] = []
    for value in cells.values:
        try:
            days.append(_parts(value)[0])
        except ValueError:
            days.append(None)
    order = _shown_order(day for day in days if day and day.either)
    dates: list[date | CellError] = []
    for index, day in enumerate(days):
        if day is None:
            dates.append(cells.error(index, advice))
        elif day.either and day.month != day.day and not order:
            dates.append(cells.error(index, f"No row shows whether the day or the month comes first. {advice}"))
        else:
            try:
                dates.append(day.as_date(order))
            except ValueError:
                dates.append(cells.error(index, f"There is no such date. {advice}"))
    return dates


def _iso_ns(values: list[Any]) -> list[int] | None:
    """The quick way, for a column that is all ISO 8601, and all with a zone or all without."""
    parse, tick = datetime.fromisoformat, timedelta(microseconds=1)
    try:
        # Shorter ones are a bare date, or a number that could pass for one.
        if min(map(len, values)) < 15:
            return None
        origin = datetime(1970, 1, 1, tzinfo=UTC if parse(values[0]).tzinfo else None)
        return [(parse(value) - origin) // tick * 1000 for value in values]
    except (ValueError, TypeError, OverflowError):
        return None


def _check_zones(cells: Cells, zones: dict[str, int]) -> None:
    """One zone throughout moves no request against another, whatever it is. Several must all be known."""
    if len(zones) > 1 and zones.keys() not in ({"utc", "offset"}, {"utc", ""}):
        raise cells.error(
            sorted(zones.values())[1], "Its time zone is not that of the rows above. Give each an offset such as +01:00"
        )


def _parts(value: Any) -> tuple[_Day | None, int | None, str]:
    """The date, the time of day less any offset, and the kind of zone. Raises `ValueError` with a cause or none."""
    if not isinstance(value, str) or not 0 < len(text := value.strip().lower()) < 100:
        raise ValueError("")
    if not (match := _CLOCK.search(text)):
        if re.fullmatch(r"[0-9]{1,2}:[0-9]{2}[.,][0-9]+", text):
            raise ValueError("A spreadsheet has dropped its date and hour. ")
        return _day(text), None, ""
    hours, minutes, seconds, fraction, half, zone, sign, zone_hours, zone_minutes = match.groups("")
    hour, minute, second = int(hours), int(minutes), int(seconds or 0)
    if hour > (12 if half else 23) or minute > 59 or second > 60:
        raise ValueError("There is no such time of day. ")
    if half:
        hour = hour % 12 + 12 * (half == "p")
    offset = int(f"{sign}1") * (60 * int(zone_hours or 0) + int(zone_minutes or 0))
    zone = "offset" if offset else "utc" if sign or zone in ("z", "utc", "gmt", "ut") else zone
    clock_ns = ((hour * 60 + minute - offset) * 60 + second) * NS_PER_S + int(fraction[:6].ljust(6, "0")) * 1000
    rest = f"{text[: match.start()]} {text[match.end() :]}"
    return _day(rest) if rest != " " else None, clock_ns, zone


@lru_cache(maxsize=4096)
def _day(text: str) -> _Day:
    words = [word for word in re.findall(r"[0-9]+|[^\W\d_]+", text) if word not in _FILLERS]
    digits = [word for word in words if word.isascii() and word.isdigit()]
    months = [_MONTH_OF[word] for word in words if word in _MONTH_OF]
    if len(words) == len(digits) == 1 and len(word := digits[0]) == 8:
        words = digits = [word[:4], word[4:6], word[6:]]
    if len(words) != 3 or len(digits) + len(months) != 3 or len(months) > 1 or max(map(len, digits)) > 4:
        raise ValueError("")
    if len(digits[0]) == 4:
        year, month, day = int(digits[0]), months[0] if months else int(digits[1]), int(digits[-1])
        return _Day(year, month, day)
    if len(digits[-1]) not in (2, 4):
        raise ValueError("")
    short = len(digits[-1]) == 2
    year = int(digits[-1]) + 2000 * short
    if months:
        return _Day(year, months[0], int(digits[0]), short_year=short)
    return _Day(year, int(digits[0]), int(digits[1]), either=True, short_year=short)


def _starts_ns(reading: ReadContext, cells: Cells, days: list[_Day | None]) -> dict[_Day | None, int]:
    """When each distinct date begins."""
    first_at: dict[_Day, int] = {}
    for index, day in enumerate(days):
        if day is not None:
            first_at.setdefault(day, index)
    order = _order(reading, cells, {day: index for day, index in first_at.items() if day.either})
    short = {day.year: index for day, index in first_at.items() if day.short_year}
    if len(short) > 1 and not reading.settings.trace_date_order:
        raise cells.error(max(short.values()), f"Its year could be the first number or the last. {_MEND}")
    starts: dict[_Day | None, int] = {}
    for day, index in first_at.items():
        try:
            starts[day] = day.as_date(order).toordinal() * _DAY_NS
        except ValueError:
            mend = f" in the order {order}. Mend it, or set --trace-date-order" if day.either else f". {_MEND}"
            raise cells.error(index, f"There is no such date{mend}") from None
    return starts


def _shown_order(days: Iterable[_Day]) -> str | None:
    for day in days:
        if max(day.month, day.day) > 12:
            return "dmy" if day.month > 12 else "mdy"
    return None


def _order(reading: ReadContext, cells: Cells, first_at: dict[_Day, int]) -> str:
    if not first_at:
        return ""
    if given := reading.use("trace_date_order"):
        return str(given)
    if shown := _shown_order(first_at):
        return shown
    for day, index in first_at.items():
        if day.month != day.day:
            raise cells.error(
                index, "No row shows whether the day or the month comes first. Add --trace-date-order dmy or mdy"
            )
    return "mdy"
