"""Parses one cell that holds a date, a time of day, or both.

dateutil reads the date. It is slow, so the time of day is cut off first, and each distinct date is parsed once.
"""

import re
from datetime import date, datetime, time
from functools import lru_cache
from typing import Any, NamedTuple

from testbed.config.units import NS_PER_S

_MAX_CHARACTERS = 99
_TIME_OF_DAY = re.compile(
    # Web servers put a colon between the year and the hour.
    r"(?:(?<![0-9:])|(?<=/[0-9]{4}:))([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:[.,]([0-9]+))?)?(?![0-9:]|[.,][0-9])"
    r"\s*(?:([ap])\.?\s?m\b\.?)?\s*(z\b|[a-z]{1,3}[tc]\b)?\s*(?:([+-])([0-9]{1,2}):?([0-9]{2})?(?: [a-z]{3,4}$)?)?"
)
_MINUTES_AND_SECONDS = re.compile(r"[0-9]{1,2}:[0-9]{2}[.,][0-9]+")
# dateutil rejects the colon that is left of a web log's date, and the Chinese for year, month and day.
_WORD = re.compile(r"[0-9]+|[^\W\d_年月日]+")
# dateutil takes whatever a date lacks from a default. A complete date reads the same with both of these.
_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 20))


class DateText(NamedTuple):
    """A date as it is written, before the order of its day and month is known."""

    # Its words and numbers, with spaces between them.
    text: str
    # The first two numbers of a date such as 03/04/2025, either of which may be the day.
    day_and_month: tuple[int, int] | None = None
    # The year's digits, if it comes last.
    trailing_year: str = ""

    @property
    def is_ambiguous(self) -> bool:
        """Whether swapping day and month changes it."""
        return self.day_and_month is not None and self.day_and_month[0] != self.day_and_month[1]


class Timestamp(NamedTuple):
    """The parts of a cell."""

    date: DateText | None
    # Since midnight, less any offset from UTC.
    time_ns: int | None
    # "utc", "offset", a zone's abbreviation, or "" for none.
    zone: str


def is_time_of_day(value: Any) -> bool:
    return isinstance(value, str) and bool(_TIME_OF_DAY.fullmatch(value.strip().lower()))


def split_timestamp(value: Any) -> Timestamp:
    """Splits a cell into date, time and zone. Raises `ValueError`, whose message is empty or starts a longer one."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if not 0 < len(text) <= _MAX_CHARACTERS:
        raise ValueError("")
    match = _TIME_OF_DAY.search(text)
    if not match:
        if _MINUTES_AND_SECONDS.fullmatch(text):
            raise ValueError("A spreadsheet has dropped its date and hour. ")
        return Timestamp(_date_text(text), None, "")
    time_ns, zone = _time_and_zone(match)
    rest = f"{text[: match.start()]} {text[match.end() :]}"
    if rest == " ":
        return Timestamp(None, time_ns, zone)
    return Timestamp(_date_text(rest), time_ns, zone)


def _time_and_zone(match: re.Match[str]) -> tuple[int, str]:
    hours, minutes, seconds, fraction, am_or_pm, zone, sign, offset_hours, offset_minutes = match.groups("")
    hour = int(hours)
    minute = int(minutes)
    second = int(seconds or 0)
    max_hour = 12 if am_or_pm else 23
    if hour > max_hour or minute > 59 or second > 60:
        raise ValueError("There is no such time of day. ")
    if am_or_pm:
        hour %= 12
    if am_or_pm == "p":
        hour += 12
    offset_min = 60 * int(offset_hours or 0) + int(offset_minutes or 0)
    if sign == "-":
        offset_min = -offset_min
    if offset_min:
        zone = "offset"
    elif sign or zone in ("z", "gmt", "ut"):
        zone = "utc"
    time_s = (hour * 60 + minute - offset_min) * 60 + second
    fraction_us = int(fraction[:6].ljust(6, "0"))
    return time_s * NS_PER_S + fraction_us * 1000, zone


@lru_cache(maxsize=4096)
def _date_text(text: str) -> DateText:
    """Finds where a date's year is, and whether its day and month could be swapped. Raises `ValueError`."""
    words = _WORD.findall(text)
    text = " ".join(words)
    numbers = [word for word in words if word.isdigit()]
    lengths = [len(number) for number in numbers]
    if lengths == [8]:
        return DateText(text)
    if len(numbers) not in (2, 3) or max(lengths) > 4:
        raise ValueError("")
    if lengths[0] == 4:
        return DateText(text)
    if lengths[-1] not in (2, 4):
        raise ValueError("")
    if len(numbers) == 2:
        return DateText(text, trailing_year=numbers[-1])
    return DateText(text, (int(numbers[0]), int(numbers[1])), numbers[-1])


@lru_cache(maxsize=4096)
def parse_date(written: DateText, order: str | None) -> date | None:
    """Returns the date, or None if there is no such date. `order` is "dmy" if the day comes before the month."""
    from dateutil import parser

    day_first = order == "dmy" and written.day_and_month is not None
    try:
        parsed, with_other_default = (
            parser.parse(written.text, default=default, dayfirst=day_first, ignoretz=True) for default in _DEFAULTS
        )
    except (ValueError, OverflowError):
        return None
    if parsed != with_other_default or parsed.time() != time.min:
        return None
    # Where a date does not fit the order that it is told, dateutil tries another in silence.
    if written.trailing_year and parsed.year % 100 != int(written.trailing_year) % 100:
        return None
    leading = (parsed.day, parsed.month) if day_first else (parsed.month, parsed.day)
    if written.day_and_month not in (None, leading):
        return None
    return parsed.date()
