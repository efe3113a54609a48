"""A file as named columns, whatever its syntax."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

# Returns the roles that some column names could have. A source finds its header by it.
Recogniser = Callable[[Sequence[str]], set[str]]
# How spreadsheets, R and people write an empty cell.
GAP_WORDS = ("-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null")
# How many of a column's first values `TableSource.sample` gives at most.
SAMPLE_SIZE = 20


class TableSource(Protocol):
    """An opened CSV, JSON or Parquet file."""

    # The syntax, for people.
    kind: str
    names: list[str]
    # Between the cells of delimited text, where it hints at the decimal mark. Otherwise empty.
    delimiter: str

    def columns(self, indices: Sequence[int]) -> list[list[Any]]:
        """Returns the values in those columns, with None or blank text where a row has none. Raises `InputError`."""

    def sample(self, index: int) -> list[Any]:
        """Returns a few of a column's first values."""

    def place(self, row: int) -> str:
        """Says where a row that `columns` gave is, as in `line 7`."""


class CellError(Exception):
    """A bad value in a row. Whoever knows where the row is in the file turns this into an `InputError`."""

    def __init__(self, row: int, cause: str) -> None:
        self.row = row
        self.cause = cause


class Cells(NamedTuple):
    """Some or all of one column's values."""

    name: str
    values: list[Any]
    # The source's row for each value.
    rows: Sequence[int]

    @classmethod
    def whole(cls, name: str, values: list[Any]) -> "Cells":
        """Returns the cells of a whole column."""
        return cls(name, values, range(len(values)))

    def only(self, positions: Sequence[int]) -> "Cells":
        """Returns the cells at those positions, in that order."""
        if positions == range(len(self.values)):
            return self
        values = [self.values[position] for position in positions]
        rows = [self.rows[position] for position in positions]
        return Cells(self.name, values, rows)

    def without_blanks(self) -> "Cells":
        return self.only([index for index, value in enumerate(self.values) if not is_blank(value)])

    def filled(self, default: Any) -> "Cells":
        """Returns the cells with `default` in place of the blank ones."""
        return self._replace(values=[default if is_blank(value) else value for value in self.values])

    def error(self, index: int, hint: str) -> CellError:
        """Returns an error that shows the cell's value, and ends in `hint`."""
        return CellError(self.rows[index], f"{describe_cell(self.name, self.values[index])}. {hint}")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    # NaN is how pandas writes a gap.
    return value is None or value != value


def describe_cell(column_name: str, value: Any) -> str:
    """Returns the start of a message, as in `priority is 'high'`."""
    if is_blank(value):
        return f"{column_name} is missing"
    return f"{column_name} is {short_repr(value)}"


def short_repr(value: Any) -> str:
    """Returns a value as a message shows it."""
    if isinstance(value, str):
        return repr(value.strip()[:40])
    return reprlib.repr(value)[:40]
