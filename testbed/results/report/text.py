"""Figures as people read them, on a terminal and in a page."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

METRIC_TITLES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "End to end"}
# Control characters, line separators, marks that reverse the direction of text, and a file name's invalid bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Rounded(str):
    """Text that remembers its exact `value`, which is what a spreadsheet gets."""

    value: float | None

    def __new__(cls, text: str, value: float | None) -> Self:
        self = super().__new__(cls, text)
        self.value = value
        return self


class Sheet(NamedTuple):
    """A table. Its first `text_columns` name the row. A header has line breaks where a terminal needs them."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1


def printable(text: str, keep: str = "") -> str:
    r"""Spells out the characters that a terminal would act on, as in `\x1b`, except for those in `keep`."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def number(value: float | None) -> str:
    """Three significant figures, or a whole number if that has more."""
    if value is None:
        return Rounded("-", None)
    whole = abs(value) >= 99.95 or isinstance(value, int)
    return Rounded(f"{value:,.0f}" if whole else f"{value:#.3g}" if value else "0", value)


def percent(share: float | None, signed: bool = False) -> str:
    if share is None:
        return number(None)
    return Rounded(f"{share:{'+' if signed else ''}.{int(abs(share) < 0.0995)}%}", share)


def yes_no(value: bool | None) -> str:
    return number(None) if value is None else "yes" if value else "no"


def setting_text(value: object) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={setting_text(each)}" for key, each in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(setting_text, value)) or number(None)
    if value is None or isinstance(value, bool):
        return yes_no(value)
    return Rounded(str(value), value) if isinstance(value, int | float) else str(value)
