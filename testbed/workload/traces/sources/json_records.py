"""JSON Lines and JSON files as grids."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from testbed.config.tables import plain_name
from testbed.errors import InputError
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import Recogniser

# Comments, and the fences of text pasted from a chat, may stand between records.
_GAP = r"(?:\s+|(?:#|//|```)[^\n]*)*+"
_START = re.compile(_GAP + r'(?=\{\s*(?:["\'}/]|\w+\s*:|$)|\[\s*(?:[\[\]{/]|$|\d+\s*[,\]]|"[^"\n]*"\s*[,\]]))')
_BELOW_A_TITLE = re.compile(r'(?:[^\n,;\t|]*\n){1,5}?(?=\[?\{")')
# Commas between records are taken as spaces, so that an array and lines of objects read alike.
_BETWEEN = re.compile(r"(?:[\s,]+|(?:#|//|```)[^\n]*)*+")
_DEEPEST = 4
# Fields beside a list of rows that say how to read those rows.
_OF_EVERY_ROW = ("blocksize", "timeunit", "timestampunit")
_MAX_FIELDS = 10_000


def json_start(text: str) -> int | None:
    """Where the JSON begins, or None if the text is something else, such as a table below `[a title]`."""
    return match.end() if (match := _START.match(text) or _BELOW_A_TITLE.match(text)) else None


class JsonSource:
    """A record is an object. Its fields are the columns, and those of an inner object have names with dots."""

    delimiter = ""

    def __init__(self, reading: ReadContext, text: str, start: int, recognise: Recogniser) -> None:
        self._reading, self._text = reading, text
        self._recognise = recognise
        self._in_array = text[start] == "["
        # Where each record starts in the text, unless they all lie in one object.
        self._offsets = array("q")
        self._records = self._parse(start)
        self._head = list(islice(self._records, 2))
        if not self._head:
            raise reading.error(f"it holds no {reading.items}")
        self.first = self._head[0]
        self.has_several = len(self._head) > 1
        self.kind = "JSON" if self._in_array else "JSON Lines"
        self.names: list[str] = []
        # Rows that have the same fields are kept together: their numbers, their values, and each column's position.
        self._shapes: dict[tuple[str, ...], tuple[list[int], list[tuple[Any, ...]], dict[int, int]]] = {}
        self._count = 0

    def load(self) -> "JsonSource":
        """Reads the rest of the records, and so fills `names`."""
        records = chain(self._head, self._records)
        if not self.has_several and (inner := self._inner_records()) is not None:
            self._reading.check_count(len(inner))
            records, self.kind = chain(inner), "JSON"
            del self._offsets[:]
        indices: dict[tuple[str, int], int] = {}
        for row, record in enumerate(records):
            if dict in map(type, record.values()):
                record = dict(_flattened(record, "", _DEEPEST))
            if (fields := tuple(record)) not in self._shapes:
                self._shapes[fields] = [], [], self._positions(fields, indices)
            rows, values, _ = self._shapes[fields]
            rows.append(row)
            values.append(tuple(record.values()))
            self._count = row + 1
        return self

    def columns(self, indices: Sequence[int]) -> list[list[Any]]:
        columns: list[list[Any]] = [[None] * self._count for _ in indices]
        for rows, values, positions in self._shapes.values():
            for column, index in zip(columns, indices, strict=True):
                if (position := positions.get(index)) is not None:
                    for row, own in zip(rows, values, strict=True):
                        column[row] = own[position]
        return columns

    def sample(self, index: int) -> list[Any]:
        _, values, positions = next(iter(self._shapes.values()))
        return [own[positions[index]] for own in values[:20]] if index in positions else []

    def place(self, row: int) -> str:
        if not self._offsets:
            return f"record {row + 1}"
        line = f"line {self._line(self._offsets[row])}"
        return f"{line}, record {row + 1}" if self._in_array else line

    def _line(self, offset: int) -> int:
        return self._text.count("\n", 0, offset) + 1

    def _positions(self, fields: tuple[str, ...], indices: dict[tuple[str, int], int]) -> dict[int, int]:
        """Spellings of a name are one column, unless one record has two of them."""
        positions, seen = {}, Counter[str]()
        for position, field in enumerate(fields):
            name = plain_name(field)
            seen[name] += 1
            if (index := indices.setdefault((name, seen[name]), len(indices))) == len(self.names):
                self.names.append(field.strip())
            positions[index] = position
        if len(self.names) > _MAX_FIELDS:
            raise self._reading.error(f"it has over {_MAX_FIELDS:,} different fields. Write one object a request")
        return positions

    def _inner_records(self) -> list[dict[str, Any]] | None:
        """The rows of a lone object that holds a list of them, or a column in each field as pandas writes it."""
        fields = self.first
        sizes = {len(value) if isinstance(value, list | dict) else -1 for value in fields.values()}
        roles = self._recognise(list(fields))
        if "input" in roles and len(sizes) == 1 and -1 not in sizes:
            self._reading.check_count(min(sizes))
            columns = [value.values() if isinstance(value, dict) else value for value in fields.values()]
            return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
        lists = [value for value in fields.values() if isinstance(value, list) and set(map(type, value)) == {dict}]
        # A list of conversations may itself be called `conversations`.
        lists = [rows for rows in lists if not roles - {"time"} or "messages" in self._roles_in(rows[0])]
        if len(lists) != 1:
            return None
        shared = {name: value for name, value in fields.items() if plain_name(name) in _OF_EVERY_ROW}
        return [shared | record for record in lists[0]] if shared else lists[0]

    def _roles_in(self, record: dict[str, Any]) -> set[str]:
        return self._recognise(list(record))

    def _parse(self, at: int) -> Iterator[dict[str, Any]]:
        """One record at a time, so that each has a line and a file with too many is dropped at the limit."""
        text, decode, is_open = self._text, json.JSONDecoder().raw_decode, False
        while (at := _skip(text, at)) < len(text):
            if text[at] == ("]" if is_open else "["):
                at, is_open = at + 1, not is_open
                continue
            if text[at] != "{":
                cause = 'not valid JSON for a trace. Each request is one object, as in {"input_tokens": 5, ...}'
                raise self._reading.error(cause, f"line {self._line(at)}")
            self._offsets.append(at)
            try:
                record, at = decode(text, at)
            except (ValueError, RecursionError) as error:
                raise self._invalid(error, at) from None
            if len(self._offsets) == 2 and not is_open:
                self._reading.check_count(text.count("\n{") + 1)
            self._reading.check_count(len(self._offsets))
            yield record
        if is_open:
            raise self._reading.error("not valid JSON: the array is never closed, so the file may be cut short")

    def _invalid(self, error: Exception, start: int) -> InputError:
        if not isinstance(error, json.JSONDecodeError):
            cause = "not valid JSON: a number is too long, or values are nested too deeply. Mend that record"
            return self._reading.error(cause, f"line {self._line(start)}")
        # A line that is cut short is noticed only at the start of the next.
        line = self._line(start) if error.colno == 1 and not self._in_array else error.lineno
        return self._reading.error(f"not valid JSON: {error.msg.removesuffix(' at')}. Mend that line", f"line {line}")


def _skip(text: str, at: int) -> int:
    return match.end() if (match := _BETWEEN.match(text, at)) else at


def _flattened(record: dict[str, Any], outer: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict) and depth:
            yield from _flattened(value, f"{outer}{name}.", depth - 1)
        else:
            yield outer + name, value
