"""Reads a table row by row, through the traces' reader, so that one faulty row hides no other."""

import math
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from testbed.config.settings import Settings
from testbed.config.tables import plain_name
from testbed.config.units import NS_PER_S
from testbed.errors import InputError
from testbed.workload.traces.cells.dates import calendar_days
from testbed.workload.traces.cells.numbers import find_decimal_mark, is_number, parse_numbers
from testbed.workload.traces.cells.times import NS_PER_UNIT, WITH_UNIT, Nanoseconds, epoch_ns
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import GAP_WORDS, CellError, Cells, is_blank
from testbed.workload.traces.sources.json_records import JsonSource
from testbed.workload.traces.sources.opening import open_table

_SWITCHES = dict.fromkeys(("true", "yes", "y", "on", "enabled"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "n", "off", "disabled"), False)
_INFINITE = ("inf", "infinity", "\u221e")
_MAX_NUMBER = 1e15
_NUMBER_ADVICE = "It must be a number from 0 up"


class Table:
    """Its columns go by keys. `keys` gives the key for each plain name; several names may share one."""

    def __init__(self, path: Path, items: str, keys: Mapping[str, str], numeric: Collection[str]) -> None:
        """The `numeric` keys' columns share one decimal mark. Raises `InputError`."""
        self._keys = keys
        self.reading = ReadContext(path, Settings(), "", items)
        grid, _ = open_table(self.reading, self._recognise)
        if isinstance(grid, JsonSource):
            grid.load()
        self.grid = grid
        named = [index for index, name in enumerate(grid.names) if name]
        self.columns: dict[str, list[Cells]] = {}
        # By a column's name and a row, what a cell that has a unit of its own is multiplied by.
        self._scales: dict[tuple[str, int], float] = {}
        for index, values in zip(named, grid.columns(named), strict=True):
            name = grid.names[index]
            cells = Cells.whole(name, [None if _is_gap(value) else value for value in values])
            key = keys.get(plain_name(name), name)
            if key in numeric and (unit := key.rpartition("_")[2]) in NS_PER_UNIT:
                self._take_units(cells, unit)
            self.columns.setdefault(key, []).append(cells)
        self._mark = find_decimal_mark(
            value for key in numeric for cells in self.columns.get(key, ()) for value in cells.values
        )
        # By a column's `id`, since two may have one name.
        self._numbers: dict[int, dict[int, float]] = {}

    def _take_units(self, cells: Cells, column_unit: str) -> None:
        """Leaves only the number in a cell such as `1.5 s`."""
        for index, value in enumerate(cells.values):
            if isinstance(value, str) and (match := WITH_UNIT.fullmatch(value)):
                cells.values[index] = match[1]
                self._scales[cells.name, index] = NS_PER_UNIT[match[2].lower()] / NS_PER_UNIT[column_unit]

    def _recognise(self, names: Sequence[str]) -> set[str]:
        return {self._keys[name] for name in map(plain_name, names) if name in self._keys}

    def rows(self) -> list["Row"]:
        count = max((len(columns[0].values) for columns in self.columns.values()), default=0)
        return [Row(self, index) for index in range(count)]

    def number(self, cells: Cells, index: int, whole: bool) -> float:
        """Raises `CellError`."""
        if id(cells) not in self._numbers:
            valid = cells.only([row for row, value in enumerate(cells.values) if is_number(value)])
            try:
                self._numbers[id(cells)] = dict(zip(valid.rows, self._parse(valid, whole), strict=True))
            except CellError:
                # Each cell then answers for itself.
                self._numbers[id(cells)] = {}
        known = self._numbers[id(cells)]
        value = known[index] if index in known else self._parse(cells.only([index]), whole)[0]
        return value * self._scales.get((cells.name, index), 1)

    def _parse(self, cells: Cells, whole: bool) -> list[float]:
        values = parse_numbers(cells, self.grid.delimiter, _NUMBER_ADVICE, whole, self._mark)
        # A whole number in JSON may be too large for a float.
        return [float(min(max(value, -1), _MAX_NUMBER)) for value in values]

    @cached_property
    def dates(self) -> list[date | CellError]:
        cells = self.columns["date"][0]
        return calendar_days(cells._replace(values=list(map(_date_text, cells.values))))


class Row:
    """Its methods raise `InputError` for a faulty cell, and note which columns were asked for."""

    def __init__(self, table: Table, index: int) -> None:
        self._table = table
        self._index = index
        self._asked: set[str] = set()

    def name(self, key: str) -> str:
        """The column's name as the file spells it."""
        filled = self._filled(key)
        return filled[0].name if filled else key

    def has(self, key: str) -> bool:
        return bool(self._filled(key))

    def text(self, key: str) -> str:
        return str(self._agreed(key, [str(cells.values[self._index]).strip() for cells in self._filled(key)]) or "")

    def number(self, key: str, whole: bool = False) -> float | None:
        """None if the cell is blank. In a column of `whole` numbers, `1,024` is likelier to be thousands."""
        value = self._agreed(key, [self._number(cells, whole) for cells in self._filled(key)])
        return None if value is None else float(value)

    def needed(self, key: str, most: float = 1e9, whole: bool = False) -> float:
        if not (value := self.number(key, whole)) or value > most:
            raise InputError(f"{self.name(key)} must be above 0 and at most {most:,.0f}.")
        return value

    def switch(self, key: str) -> bool | None:
        value = self._agreed(key, [self._switch(cells) for cells in self._filled(key)])
        return None if value is None else bool(value)

    def day(self) -> date | None:
        """The row's `date`."""
        if not self.has("date"):
            return None
        day = self._table.dates[self._index]
        if isinstance(day, CellError):
            raise InputError(day.cause)
        return day

    def unused(self) -> list[str]:
        """The keys of the filled cells that nothing has asked for."""
        return [key for key in self._table.columns if key not in self._asked and self.has(key)]

    def error(self, cause: object) -> InputError:
        return self._table.reading.error(str(cause).rstrip("."), self._table.grid.place(self._index))

    def _filled(self, key: str) -> list[Cells]:
        return [cells for cells in self._table.columns.get(key, ()) if cells.values[self._index] is not None]

    def _agreed(self, key: str, values: list[Any]) -> Any:
        self._asked.add(key)
        if len(set(values)) > 1:
            names = " and ".join(cells.name for cells in self._filled(key))
            raise InputError(f"{names} are the same thing, and differ. Keep one.")
        return values[0] if values else None

    def _number(self, cells: Cells, whole: bool) -> float:
        if str(cells.values[self._index]).strip().lower() in _INFINITE and not whole:
            return math.inf
        try:
            value = self._table.number(cells, self._index, whole)
            if not 0 <= value < _MAX_NUMBER:
                raise cells.error(self._index, _NUMBER_ADVICE)
        except CellError as error:
            raise InputError(error.cause) from None
        return value

    def _switch(self, cells: Cells) -> bool:
        text = str(cells.values[self._index]).strip().lower()
        if is_number(text):
            number = self._number(cells, whole=True)
            if number in (0, 1):
                return bool(number)
        elif text in _SWITCHES:
            return _SWITCHES[text]
        raise InputError(cells.error(self._index, "It must be true or false, or 1 or 0").cause)


def _is_gap(value: Any) -> bool:
    return is_blank(value) or (isinstance(value, str) and value.strip().lower() in GAP_WORDS)


def _date_text(value: Any) -> Any:
    """Spells out a Unix time or a Parquet timestamp, and leaves anything else as it is."""
    time_ns = value if isinstance(value, Nanoseconds) else epoch_ns(value)
    if time_ns is not None and abs(time_ns) < 1 << 63:
        return datetime.fromtimestamp(time_ns // NS_PER_S, UTC).isoformat()
    return str(value) if isinstance(value, int) else value
