"""A trace's columns by their roles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from testbed.config.distributions import MAX_TOKENS
from testbed.workload.traces.cells.numbers import whole_numbers
from testbed.workload.traces.sources.base import GAP_WORDS, Cells, TableSource, is_blank
from testbed.workload.workload import Column

# How logs and exports write a count that a request does not have.
_UNSET_WORDS = (*GAP_WORDS, "none", "-1")


@dataclass(frozen=True)
class Columns:
    """The cells of each role, all for the same rows. A role such as `status` may have several columns."""

    by_role: dict[str, list[Cells]]
    num_rows: int
    delimiter: str
    # Of all the file's columns, also those that have no role.
    source_names: list[str]

    @classmethod
    def read(cls, source: TableSource, roles: dict[str, list[int]]) -> "Columns":
        """Reads the columns whose indices `roles` gives, in one pass over the file."""
        all_indices = [index for indices in roles.values() for index in indices]
        values = dict(zip(all_indices, source.columns(all_indices), strict=True))
        by_role = {}
        for role, indices in roles.items():
            by_role[role] = [Cells.whole(source.names[index], values[index]) for index in indices]
        return cls(by_role, len(values[all_indices[0]]), source.delimiter, source.names)

    def __contains__(self, role: str) -> bool:
        return role in self.by_role

    def __getitem__(self, role: str) -> Cells:
        """Returns the role's column. Where it has several, a row takes the first value that is not blank."""
        merged, *others = self.by_role[role]
        for other in others:
            pairs = zip(merged.values, other.values, strict=True)
            merged = merged._replace(values=[second if is_blank(first) else first for first, second in pairs])
        return merged

    def get_all(self, role: str) -> list[Cells]:
        """Returns the role's columns, which may be none."""
        return self.by_role.get(role, [])

    def only(self, positions: Sequence[int]) -> "Columns":
        """Returns the rows at those positions, in that order."""
        by_role = {role: [cells.only(positions) for cells in columns] for role, columns in self.by_role.items()}
        return replace(self, by_role=by_role, num_rows=len(positions))

    def optional_counts(self, role: str) -> Column:
        """Returns the role's counts of tokens, with 0 for an unset count or a missing column. Raises `CellError`."""
        if role not in self:
            return np.zeros(self.num_rows, dtype=np.int64)
        hint = f"It must be a whole number from 0 to {MAX_TOKENS:,}, or add --trace-columns {role}=none"
        cells = self[role]
        cells = cells._replace(values=[0 if _is_unset(value) else value for value in cells.values])
        return whole_numbers(cells, self.delimiter, 0, MAX_TOKENS, hint)

    def where(self, role: str, test: Callable[[Any], bool]) -> np.ndarray:
        """Returns which rows have a value that passes the test, in any of the role's columns."""
        found = np.zeros(self.num_rows, dtype=bool)
        for cells in self.get_all(role):
            found |= np.fromiter(map(test, cells.values), bool, self.num_rows)
        return found


def _is_unset(value: Any) -> bool:
    return is_blank(value) or value == -1 or (isinstance(value, str) and value.strip().lower() in _UNSET_WORDS)
