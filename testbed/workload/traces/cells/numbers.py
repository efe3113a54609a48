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

_MAX_CHARACTERS = 60
_PLAIN = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?")
_SPACED = re.compile(r"[+-]?[0-9]{1,3}(?:[ \u00a0\u202f\u2009'\u2019][0-9]{3})+(?:[.,][0-9]*)?")
# By the decimal mark: a number with the other mark between its thousands.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{2})*(?:,[0-9]{3})+(?:\.[0-9]*)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}(?:\.[0-9]{3})+(?:,[0-9]*)?"),
}
# Its mark could stand before decimals or between thousands.
_AMBIGUOUS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# The typeset minus, and the full-width forms of East Asian keyboards.
_TO_ASCII = {0x2212: ord("-")} | {code + 0xFEE0: code for code in b"0123456789.,+-"}
_OTHER_MARK = {".": ",", ",": "."}


def is_number(value: Any) -> bool:
    text = _normalise(value)
    return _parse(text, ".") is not None or _parse(text, ",") is not None


def token_counts(cells: Cells, delimiter: str) -> Column:
    """Reads counts of tokens. Zeros are let through, for the caller to leave out. Raises `CellError`."""
    return whole_numbers(cells, delimiter, 0, MAX_TOKENS, f"It must be a whole number from 0 to {MAX_TOKENS:,}")


def whole_numbers(cells: Cells, delimiter: str, minimum: int, maximum: int, hint: str) -> Column:
    """Reads whole numbers within those bounds. Raises `CellError`, which ends in `hint`."""
    values = parse_numbers(cells, delimiter, hint, whole=True)
    invalid = {value for value in set(values) if not minimum <= value <= maximum or value % 1}
    if invalid:
        raise cells.error(next(index for index, value in enumerate(values) if value in invalid), hint)
    return np.fromiter(map(int, values), np.int64, len(values))


def find_decimal_mark(values: Iterable[Any]) -> str | None:
    """Returns the decimal mark of those values that can be read in only one way, if they agree on one."""
    found = set()
    for text in map(_normalise, values):
        marks = _possible_marks(text)
        if len(marks) == 1 and not _AMBIGUOUS.fullmatch(text):
            found.add(marks[0])
    return found.pop() if len(found) == 1 else None


def parse_numbers(cells: Cells, delimiter: str, hint: str, whole: bool = False, mark: str | None = None) -> list[Exact]:
    """Reads a column of numbers. Raises `CellError`, which ends in `hint`.

    One decimal mark holds for the whole column: `mark`, or the one that the column shows.
    """
    values = cells.values
    types = set(map(type, values))
    if types <= {int}:
        return values
    if types == {str} and _are_all_digits(values):
        return list(map(int, values))
    texts = list(map(_normalise, values))
    if str not in types:
        mark = "."
    mark = mark or _column_decimal_mark(cells, texts, delimiter, whole)
    numbers: list[Exact] = []
    for index, text in enumerate(texts):
        number = _parse(text, mark)
        if number is None:
            raise cells.error(index, "Write it with the same decimal mark as the others" if is_number(text) else hint)
        numbers.append(number)
    return numbers


def labels(cells: Cells) -> list[str]:
    """Returns names or ids as text, blank where there is none. Raises `CellError`."""
    texts = []
    for index, value in enumerate(cells.values):
        if isinstance(value, list | dict):
            raise cells.error(index, "It must be a name or a number")
        text = "" if is_blank(value) else str(value).strip()
        # pandas turns whole numbers into floats in a column with gaps.
        if text.endswith(".0") and text[:-2].removeprefix("-").isdigit():
            text = text[:-2]
        texts.append(text)
    return texts


def _are_all_digits(texts: list[str]) -> bool:
    if not all(texts) or max(map(len, texts)) > _MAX_CHARACTERS:
        return False
    joined = "".join(texts)
    return joined.isascii() and joined.isdigit()


def _normalise(value: Any) -> str:
    """Returns a cell as ASCII text, without quotes or spaces between thousands."""
    if not isinstance(value, str):
        return repr(value) if type(value) in (int, float) and abs(value) < 1e30 else ""
    if value[:1].isdigit() and value[-1].isdigit() and value.isascii() and " " not in value and "'" not in value:
        return value
    # Spreadsheets keep a number as text with ="1" or '1.
    text = value.strip().removeprefix("=").strip("\"'").translate(_TO_ASCII)
    if len(text) <= _MAX_CHARACTERS and _SPACED.fullmatch(text):
        return re.sub(r"[^0-9.,+-]", "", text)
    return text


def _parse(text: str, mark: str) -> Decimal | None:
    """Returns the number that the text is with that decimal mark, or None if it is not one."""
    if len(text) > _MAX_CHARACTERS:
        return None
    if _OTHER_MARK[mark] in text:
        if not _GROUPED[mark].fullmatch(text):
            return None
        text = text.replace(_OTHER_MARK[mark], "")
    text = text.replace(",", ".")
    return Decimal(text) if _PLAIN.fullmatch(text) else None


def _possible_marks(text: str) -> list[str]:
    return [mark for mark in ".," if _parse(text, mark) is not None]


def _column_decimal_mark(cells: Cells, texts: list[str], delimiter: str, whole: bool) -> str:
    """Returns the mark of the first number that can be read in only one way, or else what the file suggests.

    Raises `CellError` if nothing settles it.
    """
    ambiguous: list[str] = []
    for text in texts:
        if _AMBIGUOUS.fullmatch(text):
            ambiguous.append(text)
        elif "." in text or "," in text:
            marks = _possible_marks(text)
            if len(marks) == 1:
                return marks[0]
            if not marks:
                # It is no number at all. Choose a mark that suits the cells above, so that this one is reported.
                return _separator(ambiguous[0]) if ambiguous else "."
    if not ambiguous:
        return "."
    has_other_numbers = len(ambiguous) < len(texts)
    if mark := _settle_ambiguous(ambiguous, delimiter, whole, has_other_numbers):
        return mark
    raise cells.error(texts.index(ambiguous[0]), _ambiguity_hint(ambiguous[0], whole))


def _separator(ambiguous_text: str) -> str:
    """Returns the point or comma of a number such as `1.234`."""
    return ambiguous_text[-4]


def _settle_ambiguous(ambiguous: list[str], delimiter: str, whole: bool, has_other_numbers: bool) -> str | None:
    """Returns the decimal mark of a column whose only marks are in numbers such as `1.234`, or None if unclear."""
    separator = _separator(ambiguous[0])
    # Where commas part the cells, or the file is JSON, a point is never put between thousands.
    points_are_decimal = delimiter in (",", "")
    if separator == "." and points_are_decimal:
        return None if whole and has_other_numbers else "."
    if whole:
        if points_are_decimal or has_other_numbers or not all(text.endswith("000") for text in ambiguous):
            return _OTHER_MARK[separator]
        return None
    if (separator, delimiter) in ((",", ";"), (".", "\t"), (".", "|")):
        return separator
    if points_are_decimal and has_other_numbers and any(text.endswith("0") for text in ambiguous):
        # Decimals are written either to a fixed width or without their last zeros, and these are neither.
        return "."
    return None


def _ambiguity_hint(text: str, whole: bool) -> str:
    separator = _separator(text)
    as_thousands = text.replace(separator, "")
    as_decimal = text.replace(separator, ".") + "0"
    if whole:
        as_decimal = as_decimal.removesuffix(".0000")
    return f"Its {separator!r} could mark thousands or decimals. Write it as {as_thousands} or {as_decimal}"
