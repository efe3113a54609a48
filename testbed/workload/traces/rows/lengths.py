"""Reads how long each row's prompt and answer are, from counts, text or messages."""

from typing import NamedTuple

import numpy as np

from testbed.workload.traces.cells.numbers import is_number, token_counts
from testbed.workload.traces.cells.token_counter import TokenCounter
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.rows.columns import Columns
from testbed.workload.traces.rows.messages import read_chats
from testbed.workload.traces.rows.outcomes import served_rows
from testbed.workload.traces.rows.role_names import TEXT_ROLES
from testbed.workload.traces.rows.usage import complete_lengths
from testbed.workload.traces.sources.base import Cells, is_blank
from testbed.workload.workload import Column

_ROWS_SAMPLED = 100


class RowLengths(NamedTuple):
    """The tokens of every row. A row that was not served has 0, since its cells may be blank."""

    inputs: Column
    outputs: Column
    served: np.ndarray


def read_lengths(context: ReadContext, columns: Columns) -> RowLengths:
    """Reads the lengths of the rows that were served. Raises `InputError` and `CellError`."""
    served = served_rows(context, columns)
    if not served.all():
        columns = columns.only(np.flatnonzero(served).tolist())
    counter = TokenCounter(context)
    if "input" not in columns and "messages" in columns:
        prompts = counter.count(["".join(message.text for message in chat) for chat in read_chats(columns)])
    else:
        prompts = _role_lengths(context, columns, "input", counter)
    answers = _role_lengths(context, columns, "output", counter)
    inputs, outputs = np.zeros((2, len(served)), dtype=np.int64)
    inputs[served], outputs[served] = complete_lengths(context, columns, prompts, answers)
    return RowLengths(inputs, outputs, served)


def _role_lengths(context: ReadContext, columns: Columns, role: str, counter: TokenCounter) -> Column:
    """Returns the counts of `input` or `output`, or else counts the text that stands in for them."""
    if role in columns:
        return token_counts(columns[role], columns.delimiter)
    text_role = TEXT_ROLES[role]
    cells = columns[text_role]
    # A column called `prompt` or `output` may hold either the text or its length.
    if not context.maps_role(text_role) and _holds_mostly_numbers(cells):
        return token_counts(cells, columns.delimiter)
    for index, value in enumerate(cells.values):
        if isinstance(value, list | dict):
            raise cells.error(index, f"It must be text. Or name a column of counts with --trace-columns {role}=NAME")
    lengths = counter.count(_texts(cells))
    if role == "input" and "system" in columns:
        lengths += counter.count(_texts(columns["system"]))
    return lengths


def _holds_mostly_numbers(cells: Cells) -> bool:
    sample = [value for value in cells.values[:_ROWS_SAMPLED] if not is_blank(value)]
    return 2 * sum(map(is_number, sample)) >= len(sample)


def _texts(cells: Cells) -> list[str]:
    return list(map(str, cells.filled("").values))
