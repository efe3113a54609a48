"""Finds the rows that are not one plain request: failures, warm-ups, sums, and several answers to one prompt."""

from functools import lru_cache
from typing import Any

import numpy as np

from testbed.config.tables import plain_name
from testbed.workload.traces.cells.numbers import is_number, parse_numbers
from testbed.workload.traces.context import ReadContext, counted
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.sources.base import Cells, is_blank

_NO = {"", "0", "00", "false", "no", "none", "null", "nil", "na", "nan"}
_FAILED_STARTS = ("fail", "err", "reject", "timeout", "timedout", "ratelimit", "throttl", "warmup")
_CANCELLED_STARTS = ("cancel", "abort", "incomplete")
# Each role that cannot be replayed, with what to do about a value above 1.
_ONE_ONLY = {
    "choices": "Several answers to one prompt are not supported. Write a row for each answer",
    "count": "A row must be one request, not a sum of several. Write a row for each request",
}


def refuse_unsupported_rows(columns: Columns) -> None:
    """Raises `CellError` for a row that stands for several requests or answers, or that has images or audio."""
    for role, advice in _ONE_ONLY.items():
        for cells in columns.each(role):
            counts = _counts(cells, columns.delimiter)
            is_row_number = len(counts) > 2 and counts == list(range(counts[0], counts[0] + len(counts)))
            if not is_row_number and max(counts, default=0) > 1:
                index = next(index for index, count in enumerate(counts) if count > 1)
                raise cells.error(index, f"{advice}, or ignore the column with --trace-columns {role}=none")
    for cells in columns.each("media"):
        for index, value in enumerate(cells.values):
            if _is_set(value):
                advice = "To replay the tokens alone, add --trace-columns media=none"
                raise cells.error(index, f"Images, audio and video are not supported. {advice}")


def _counts(cells: Cells, delimiter: str) -> list[int]:
    """A list counts as its length, and whatever is not a number as 1."""
    values = [len(value) if isinstance(value, list) else value for value in cells.values]
    values = [value if is_number(value) else 1 for value in values]
    return list(map(int, parse_numbers(cells._replace(values=values), delimiter, "It must be a count", whole=True)))


def served_rows(reading: ReadContext, columns: Columns) -> np.ndarray:
    """Returns which rows to replay, and counts the others in a warning. Raises `InputError` if none is left."""
    failed = columns.where("error", _is_error) | columns.where("status", _is_failure)
    failed |= columns.where("success", lambda value: not is_blank(value) and not _is_set(value))
    cancelled = columns.where("cancelled", _is_set) | columns.where("status", _is_cancellation)
    # A cancelled request loaded the server for as long as it ran, if the trace says how long that was.
    if cancelled.any():
        failed |= cancelled & (columns.where("input", is_blank) | columns.where("output", is_blank))
        if count := int((cancelled & ~failed).sum()):
            reading.warnings.append(f"The trace has {counted(count, 'cancelled request')}, sent for the tokens given.")
    if failed.any():
        roles = [role for role in ("error", "status", "success", "cancelled") if role in columns]
        names = " or ".join(cells.name for role in roles for cells in columns.each(role))
        flag = " ".join(f"{role}=none" for role in roles)
        reason = f"failed or warm-up, going by {names}. To keep them, add --trace-columns '{flag}'"
        if failed.all():
            raise reading.error(f"all its requests are {reason}")
        reading.warnings.append(f"Left out {int(failed.sum()):,} of the trace's {len(failed):,} requests as {reason}.")
    return ~failed


@lru_cache(maxsize=1024)
def _word(text: str) -> str:
    return plain_name(text)


def _is_set(value: Any) -> bool:
    return not is_blank(value) and _word(str(value)[:40]) not in _NO


def _is_error(value: Any) -> bool:
    return _is_set(value) and _word(str(value)[:40]) not in ("ok", "success", "noerror", "200")


def _is_failure(status: Any) -> bool:
    word = _word(str(status)[:40].removesuffix(".0"))
    is_http_error = word[:1] in ("4", "5") and word[:3].isdigit() and len(word) > 2 and not word[3:4].isdigit()
    return is_http_error or word.startswith(_FAILED_STARTS) or word.endswith(("error", "failed"))


def _is_cancellation(status: Any) -> bool:
    return _word(str(status)[:40]).startswith(_CANCELLED_STARTS)
