"""Reads numbers as people and spreadsheets write them, exactly, and never guesses what `1.234` means."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.workload.traces.sources.base import Cells, is_blank
from testbed.workload.workload import Column

Exact = int | Decimal

_LONGEST = 60
_PLAIN = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?")
_SPACED = re.compile(r"[+-]?[0-9]{1,3}(?:[ \u00a0\u202f\u2009'\u2019][0-9]{3})+(?:[.,][0-9]*)?")
# By the decimal mark: a number with the other mark between its thousands.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{2})*(?:,[0-9]{3})+(?:\.[0-9]*)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]*)?"),
}
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# The typeset minus, and the full-width forms of East Asian keyboards.
_TO_ASCII = {0x2212: ord("-")} | {code + 0xFEE0: code for code in b"0123456789.,+-"}
_OTHER = {".": ",", ",": "."}


def is_number(value: Any) -> bool:
    text = _tidy(value)
    return _exact(text, ".") is not None or _exact(text, ",") is not None


def token_counts(cells: Cells, delimiter: str) -> Column:
    """Zeros are let through, for the caller to leave out. Raises `CellError`."""
    return whole_numbers(cells, delimiter, 0, MAX_TOKENS, f"It must be a whole number from 0 to {MAX_TOKENS:,}")


def whole_numbers(cells: Cells, delimiter: str, least: int, most: int, mend: str) -> Column:
    """Raises `CellError`, which ends in `mend`."""
    values = parse_numbers(cells, delimiter, mend, whole=True)
    if values and (min(values) < least or max(values) > most or any(value % 1 for value in set(values))):
        raise cells.error(next(at for at, value in enumerate(values) if not least <= value <= most or value % 1), mend)
    return np.fromiter(map(int, values), np.int64, len(values))


def find_decimal_mark(values: Iterable[Any]) -> str | None:
    """Returns the decimal mark of those values that can be read in only one way, if they agree on one."""
    shown = set()
    for text in map(_tidy, values):
        marks = [mark for mark in ".," if _exact(text, mark) is not None]
        if len(marks) == 1 and not _EITHER.fullmatch(text):
            shown.add(marks[0])
    return shown.pop() if len(shown) == 1 else None


def parse_numbers(cells: Cells, delimiter: str, mend: str, whole: bool = False, mark: str | None = None) -> list[Exact]:
    """One decimal mark holds for the whole column: `mark`, or the one that the column shows.

    Raises `CellError`, which ends in `mend`.
    """
    values = cells.values
    kinds = set(map(type, values))
    if kinds <= {int}:
        return values
    if kinds == {str} and all(values) and max(map(len, values)) <= _LONGEST:
        joined = "".join(values)
        if joined.isascii() and joined.isdigit():
            return list(map(int, values))
    texts = list(map(_tidy, values))
    if str not in kinds:
        mark = "."
    mark = mark or _decimal_mark(cells, texts, delimiter, whole)
    parsed: list[Exact] = []
    for index, text in enumerate(texts):
        if (number := _exact(text, mark)) is None:
            raise cells.error(index, "Write it with the same decimal mark as the others" if is_number(text) else mend)
        parsed.append(number)
    return parsed


def _tidy(value: Any) -> str:
    if not isinstance(value, str):
        return repr(value) if type(value) in (int, float) and abs(value) < 1e30 else ""
    if value[:1].isdigit() and value[-1].isdigit() and value.isascii() and " " not in value and "'" not in value:
        return value
    # Spreadsheets keep a number as text with ="1" or '1.
    text = value.strip().removeprefix("=").strip("\"'").translate(_TO_ASCII)
    return re.sub(r"[^0-9.,+-]", "", text) if len(text) <= _LONGEST and _SPACED.fullmatch(text) else text


def _exact(text: str, mark: str) -> Decimal | None:
    if len(text) > _LONGEST:
        return None
    if _OTHER[mark] in text:
        if not _GROUPED[mark].fullmatch(text):
            return None
        text = text.replace(_OTHER[mark], "")
    text = text.replace(",", ".")
    return Decimal(text) if _PLAIN.fullmatch(text) else None


def _decimal_mark(cells: Cells, texts: list[str], delimiter: str, whole: bool) -> str:
    """The first number that can be read in only one way settles it. Failing that, the file's kind may."""
    doubtful: dict[int, str] = {}
    for index, text in enumerate(texts):
        if _EITHER.fullmatch(text):
            doubtful[index] = text
        elif "." in text or "," in text:
            if len(marks := [mark for mark in ".," if _exact(text, mark) is not None]) == 1:
                return marks[0]
            if not marks:
                # It is no number at all, and that is the fault to report.
                return next((each[-4] for each in doubtful.values()), ".")
    if not doubtful:
        return "."
    index, text = next(iter(doubtful.items()))
    mark, has_bare = text[-4], len(doubtful) < len(texts)
    # Where commas part the cells, or the file is JSON, a point is never put between thousands.
    points_are_decimal = delimiter in (",", "")
    if mark == "." and points_are_decimal:
        if not (whole and has_bare):
            return "."
    elif whole:
        if points_are_decimal or has_bare or not all(each.endswith("000") for each in doubtful.values()):
            return _OTHER[mark]
    elif (mark, delimiter) in ((",", ";"), (".", "\t"), (".", "|")):
        return mark
    elif points_are_decimal and has_bare and any(each.endswith("0") for each in doubtful.values()):
        # Decimals are written either to a fixed width or without their last zeros, and these are neither.
        return "."
    fraction = f"{text[:-4]}.{text[-3:]}0"
    mend = f"Write it as {text.replace(mark, '')} or {fraction.removesuffix('.0000') if whole else fraction}"
    raise cells.error(index, f"Its {mark!r} could mark thousands or decimals. {mend}")


def labels(cells: Cells) -> list[str]:
    """Names or ids as text, blank where there is none. Raises `CellError`."""
    texts = []
    for index, value in enumerate(cells.values):
        if isinstance(value, list | dict):
            raise cells.error(index, "It must be a name or a number")
        # pandas turns whole numbers into floats in a column with gaps.
        text = "" if is_blank(value) else str(value).strip()
        texts.append(text.removesuffix(".0") if text[:-2].removeprefix("-").isdigit() else text)
    return texts
