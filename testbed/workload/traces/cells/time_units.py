"""Finds the unit in the name of a column of times, as in `arrival_s` or `Time (ms)`."""

import re
from typing import NamedTuple

# The usual names of a column of arrival times, less any unit.
TIME_NAMES = (
    {"time", "timestamp", "timestamps", "ts", "t", "datetime", "arrival", "arrivals", "arrivaltime", "due"}
    | {"arrivaltimestamp", "arrivedat", "start", "starttime", "starttimes", "startedat", "created", "createdat"}
    | {"submittime", "submittedat", "sendtime", "sentat", "receivedat", "requesttimestamp", "epoch", "unixtime"}
    | {"timestampstart"}
)
_UNIT_WORDS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us µs μs usec micros microsecond microseconds",
    "ns": "ns nsec nano nanos nanosecond nanoseconds",
    "min": "mins minutes",
    "h": "hours",
}
UNIT_BY_WORD = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}
_FILLER_WORDS = ("in", "utc", "unix", "epoch", "iso")


class NameWithUnit(NamedTuple):
    """A column's plain name less the unit that it ends in, and that unit."""

    stem: str
    unit: str | None


def split_unit(name: str) -> NameWithUnit:
    """Splits off the unit. It goes by words, since `arrival_s` is in seconds and `arrivals` need not be."""
    camel_case_split = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[^\W_]+", camel_case_split.lower())
    unit = None
    if words and words[-1] in UNIT_BY_WORD:
        unit = UNIT_BY_WORD[words.pop()]
    while len(words) > 1 and words[-1] in _FILLER_WORDS:
        words.pop()
    stem = "".join(words)
    # As in `timestampms`.
    if not unit and stem[:-2] in TIME_NAMES and stem[-2:] in ("ms", "us", "ns"):
        return NameWithUnit(stem[:-2], stem[-2:])
    return NameWithUnit(stem, unit)
