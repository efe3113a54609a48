"""The in-memory form of a run's tables."""

from typing import Any

from numpy.typing import NDArray

# Columns of equal length, by name.
Table = dict[str, NDArray[Any]]
