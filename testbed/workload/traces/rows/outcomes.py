"""Finds the rows that are not one plain request: failures, warm-ups, sums, and several answers to one prompt."""

import re
from functools import lru_cache
from typing import Any

import numpy as np

from testbed.config.tables import plain_name
from testbed.workload.traces.cells.numbers import is_number, parse_numbers
from testbed.workload.traces.context import ReadContext, counted
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.sources.base import Cells, is_blank

_FALSE_WORDS = {"", "0", "00", "false", "no", "none", "null", "nil", "na", "nan"}
_NO_ERROR_WORDS = ("ok", "success", "noerror", "200")
_FAILURE_PREFIXES = ("fail", "err", "reject", "timeout", "timedout", "ratelimit", "throttl", "warmup")
_CANCELLATION_PREFIXES = ("cancel", "abort", "incomplete")
_HTTP_ERROR = re.compile(r"[45]\d\d(?!\d)")
# The roles whose value must be at most 1, and what to do about a larger one.
_AT_MOST_ONE = {
    "choices": "Several answers to one prompt are not supported. Write a row for each answer",
    "count": "A row must be one request, not a sum of several. Write a row for each request",
}

# A column of statuses has few distinct values.
_cached_plain_name = lru_cache(maxsize=1024)(plain_name)


def refuse_unsupported_rows(columns: Columns) -> None:
    """Refuses a row that stands for several requests or answers, or that has images or audio. Raises `CellError`."""
    for role, hint in _AT_MOST_ONE.items():
        for cells in columns.get_all(role):
            counts = _read_counts(cells, columns.delimiter)
            is_row_number = len(counts) > 2 and counts == list(range(counts[0], counts[0] + len(counts)))
            if not is_row_number and max(counts, default=0) > 1:
                index = next(index for index, count in enumerate(counts) if count > 1)
                raise cells.error(index, f"{hint}, or ignore the column with --trace-columns {role}=none")
    for cells in columns.get_all("media"):
        for index, value in enumerate(cells.values):
            if _is_true(value):
                hint = "To replay the tokens alone, add --trace-columns media=none"
                raise cells.error(index, f"Images, audio and video are not supported. {hint}")


def _read_counts(cells: Cells, delimiter: str) -> list[int]:
    cells = cells._replace(values=list(map(_as_count, cells.values)))
    return list(map(int, parse_numbers(cells, delimiter, "It must be a count", whole=True)))


def _as_count(value: Any) -> Any:
    """Takes a list for its length, and whatever is not a number for 1."""
    if isinstance(value, list):
        return len(value)
    return value if is_number(value) else 1


def served_rows(context: ReadContext, columns: Columns) -> np.ndarray:
    """Returns which rows to replay, and counts the others in a warning. Raises `InputError` if none is left."""
    failed = columns.where("error", _is_error) | columns.where("status", _is_failure)
    failed |= columns.where("success", _is_false)
    cancelled = columns.where("cancelled", _is_true) | columns.where("status", _is_cancellation)
    # A cancelled request loaded the server for as long as it ran, if the trace says how long that was.
    if cancelled.any():
        failed |= cancelled & (columns.where("input", is_blank) | columns.where("output", is_blank))
        if count := int((cancelled & ~failed).sum()):
            context.warnings.append(f"The trace has {counted(count, 'cancelled request')}, sent for the tokens given.")
    if failed.any():
        _report_failures(context, columns, failed)
    return ~failed


def _report_failures(context: ReadContext, columns: Columns, failed: np.ndarray) -> None:
    roles = [role for role in ("error", "status", "success", "cancelled") if role in columns]
    names = " or ".join(cells.name for role in roles for cells in columns.get_all(role))
    flag = " ".join(f"{role}=none" for role in roles)
    reason = f"failed or warm-up, going by {names}. To keep them, add --trace-columns '{flag}'"
    if failed.all():
        raise context.error(f"all its requests are {reason}")
    context.warnings.append(f"Left out {int(failed.sum()):,} of the trace's {len(failed):,} requests as {reason}.")


def _as_word(value: Any) -> str:
    return _cached_plain_name(str(value)[:40])


def _is_true(value: Any) -> bool:
    return not is_blank(value) and _as_word(value) not in _FALSE_WORDS


def _is_false(value: Any) -> bool:
    return not is_blank(value) and _as_word(value) in _FALSE_WORDS


def _is_error(value: Any) -> bool:
    return _is_true(value) and _as_word(value) not in _NO_ERROR_WORDS


def _is_failure(status: Any) -> bool:
    word = _cached_plain_name(str(status)[:40].removesuffix(".0"))
    return bool(_HTTP_ERROR.match(word)) or word.startswith(_FAILURE_PREFIXES) or word.endswith(("error", "failed"))


def _is_cancellation(status: Any) -> bool:
    return _as_word(status).startswith(_CANCELLATION_PREFIXES)
