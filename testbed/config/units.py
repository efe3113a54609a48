"""Durations. All times are kept as whole nanoseconds, so that sums of them are exact."""

import re
from decimal import Decimal

NS_PER_MS = 1_000_000
NS_PER_S = 1_000_000_000
# Clocks are stored in 64 bits, which hold 292 years.
MAX_NS = 100 * 365 * 86_400 * NS_PER_S

_NS_PER_UNIT = {"ns": 1, "us": 1_000, "µs": 1_000, "ms": NS_PER_MS, "s": NS_PER_S, "min": 60 * NS_PER_S}
_DURATION = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([a-zµ]*)")


def parse_duration_ns(text: str) -> int:
    """Reads `10ms`, `1.5s` and the like. Raises `ValueError` unless it is positive and has a unit."""
    match = _DURATION.fullmatch(text.strip().lower())
    if not match or (match[2] and match[2] not in _NS_PER_UNIT):
        raise ValueError(f"{text!r} is not a duration. Write a number and us, ms, s or min, as in 500ms")
    if not match[2]:
        raise ValueError(f"{text!r} has no unit. Write {match[1]}ms or {match[1]}s")
    duration_ns = round(Decimal(match[1]) * _NS_PER_UNIT[match[2]])
    if not 0 < duration_ns <= 86_400 * NS_PER_S:
        raise ValueError(f"{text!r} must be more than zero and at most a day")
    return duration_ns
