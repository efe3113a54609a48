"""A file as named columns, whatever its syntax."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

# Gives the roles that some column names could have. A grid finds its header by it.
Recogniser = Callable[[Sequence[str]], set[str]]
# How spreadsheets, R and people write an empty cell.
GAP_WORDS = ("-", "\u2013", "\u2014", "n/a", "#n/a", "na", "nan", "null")


class TableSource(Protocol):
    # The syntax, for people.
    kind: str
    names: list[str]
    # Between the cells of delimited text, where it hints at the decimal mark. Otherwise empty.
    delimiter: str

    def columns(self, indices: Sequence[int]) -> list[list[Any]]:
        """The values in those columns, with None or blank text where a row has none. Raises `InputError`."""

    def sample(self, index: int) -> list[Any]:
        """A few of a column's first values."""

    def place(self, row: int) -> str:
        """Where a row that `columns` gave is, as in `line 7`."""


class CellError(Exception):
    """Whoever knows where the row is in the file turns this into an `InputError`."""

    def __init__(self, row: int, cause: str) -> None:
        self.row = row
        self.cause = cause


class Cells(NamedTuple):
    """Some of one column."""

    name: str
    values: list[Any]
    # The grid's row for each value.
    rows: Sequence[int]

    @classmethod
    def whole(cls, name: str, values: list[Any]) -> "Cells":
        return cls(name, values, range(len(values)))

    def only(self, positions: Sequence[int]) -> "Cells":
        """The values at those positions, in that order."""
        if positions == range(len(self.values)):
            return self
        return Cells(self.name, [self.values[at] for at in positions], [self.rows[at] for at in positions])

    def filled(self, default: Any) -> "Cells":
        """With `default` in the blank cells."""
        return self._replace(values=[default if is_blank(value) else value for value in self.values])

    def error(self, index: int, mend: str) -> CellError:
        value = self.values[index]
        return CellError(self.rows[index], f"{self.name} is {'missing' if is_blank(value) else shown(value)}. {mend}")


def is_blank(value: Any) -> bool:
    # NaN is how pandas writes a gap.
    return value is None or (not value.strip() if isinstance(value, str) else value != value)


def shown(value: Any) -> str:
    return repr(value.strip()[:40]) if isinstance(value, str) else reprlib.repr(value)[:40]
