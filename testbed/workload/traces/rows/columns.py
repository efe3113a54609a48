"""A trace's columns by their roles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.workload.traces.cells.numbers import whole_numbers
from testbed.workload.traces.sources.base import GAP_WORDS, Cells, TableSource, is_blank
from testbed.workload.workload import Column

# How logs and exports write a count that a request does not have.
_UNSET = (*GAP_WORDS, "none", "-1")


@dataclass(frozen=True)
class Columns:
    """All have the same rows. A role such as `status` may have several columns."""

    by_role: dict[str, list[Cells]]
    delimiter: str
    count: int

    @classmethod
    def read(cls, grid: TableSource, roles: dict[str, list[int]]) -> "Columns":
        indices = [index for indices in roles.values() for index in indices]
        values = dict(zip(indices, grid.columns(indices), strict=True))
        by_role = {
            role: [Cells.whole(grid.names[index], values[index]) for index in indices]
            for role, indices in roles.items()
        }
        return cls(by_role, grid.delimiter, len(values[indices[0]]))

    def __contains__(self, role: str) -> bool:
        return role in self.by_role

    def __getitem__(self, role: str) -> Cells:
        """The role's column. Where it has several, a row takes the first value that is not blank."""
        first, *others = self.by_role[role]
        for other in others:
            pairs = zip(first.values, other.values, strict=True)
            first = first._replace(values=[second if is_blank(value) else value for value, second in pairs])
        return first

    def each(self, role: str) -> list[Cells]:
        return self.by_role.get(role, [])

    def only(self, positions: Sequence[int]) -> "Columns":
        by_role = {role: [cells.only(positions) for cells in columns] for role, columns in self.by_role.items()}
        return Columns(by_role, self.delimiter, len(positions))

    def optional_counts(self, role: str) -> Column:
        """The role's counts of tokens, with 0 for an unset count or a missing column. Raises `CellError`."""
        if role not in self:
            return np.zeros(self.count, dtype=np.int64)
        advice = f"It must be a whole number from 0 to {MAX_TOKENS:,}, or add --trace-columns {role}=none"
        cells = self[role].filled(0)
        cells = cells._replace(values=[0 if _is_unset(value) else value for value in cells.values])
        return whole_numbers(cells, self.delimiter, 0, MAX_TOKENS, advice)

    def where(self, role: str, test: Callable[[Any], bool]) -> np.ndarray:
        """Which rows have a value that passes the test, in any of the role's columns."""
        found = np.zeros(self.count, dtype=bool)
        for cells in self.each(role):
            found |= np.fromiter(map(test, cells.values), bool, self.count)
        return found


def _is_unset(value: Any) -> bool:
    return value == -1 or (isinstance(value, str) and value.strip().lower() in _UNSET)
