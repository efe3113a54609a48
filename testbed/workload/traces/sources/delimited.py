"""CSV and TSV files as grids."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from testbed.config.tables import Header, cells_below, lines_of, plain_name, possible_headers
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import Recogniser

_SUMS = {"total", "totals", "sum", "grandtotal"}


class DelimitedSource:
    def __init__(self, reading: ReadContext, text: str, recognise: Recogniser) -> None:
        reading.check_count(text.count("\n") - 1, "lines")
        self._reading, self._text = reading, text
        self._recognise = recognise
        header = max(possible_headers(lines_of(text)), key=self._likelihood, default=None)
        if header is None:
            raise reading.error("it has no header. Save it as CSV, with the columns' names in the first line")
        self._header = header
        self.names, self.delimiter = header.names, header.delimiter
        self.kind = "TSV" if header.delimiter == "\t" else "CSV"
        self._lines = array("q")

    def _likelihood(self, header: Header) -> tuple[int, bool, int]:
        """The first of the likeliest is taken. One with no known name serves to tell the user what was found."""
        known = len(self._recognise(header.names))
        return known if len(header.names) > 1 else 0, any(map(str.isalpha, "".join(header.names))), len(header.names)

    def columns(self, indices: Sequence[int]) -> list[list[Any]]:
        columns: list[list[Any]] = [[] for _ in indices]
        appends = [(column.append, index) for column, index in zip(columns, indices, strict=True)]
        self._lines = lines = array("q")
        for line, cells in self._requests():
            lines.append(line)
            for append, index in appends:
                append(cells[index])
        return columns

    def sample(self, index: int) -> list[Any]:
        return [cells[index] for cells in self._first_rows]

    def place(self, row: int) -> str:
        return f"line {self._lines[row]}"

    @cached_property
    def _first_rows(self) -> list[list[str]]:
        return [cells for _, cells in islice(self._requests(), 20)]

    def _requests(self) -> Iterator[tuple[int, list[str]]]:
        """Rows as wide as the header, less comments, repeats of the header and a footer."""
        width, names = len(self.names), [plain_name(name) for name in self.names]
        first_role = self._recognise(self.names[:1])
        footer: tuple[int, list[str]] | None = None
        # A tenant or a session may be called Total, so such a row is a sum only if it is the one and the last.
        has_labels = bool(first_role & {"tenant", "session"})
        possible_sum: tuple[int, list[str]] | None = None
        sums_seen = 0
        for line, cells in cells_below(self._reading.path, lines_of(self._text), self._header):
            # Most rows start with a time or a count, and need no closer look.
            if not cells[0][:1].isdigit():
                word = plain_name(cells[0][:100])
                if word == names[0] and [plain_name(cell) for cell in cells[:width]] == names:
                    continue
                # A prompt may look like anything.
                if len(cells) != width or not first_role & {"prompt", "answer"}:
                    lone = width > 1 and not "".join(cells[1:]).strip()
                    is_comment = cells[0].startswith("#") and (lone or not cells[0][1:2].isalnum())
                    if is_comment or not "".join(cells).strip("-+=:| "):
                        continue
                    if lone or (word in _SUMS and not first_role - {"time", "id"}):
                        footer = footer or (line, cells)
                        continue
            if footer:
                note = footer[1][0].strip()[:40]
                cause = f"{note!r} stands among the {self._reading.items} and is not one. Remove that line"
                raise self._reading.error(cause, f"line {footer[0]}")
            if len(cells) != width and (len(cells) < width or "".join(cells[width:]).strip()):
                mend = "Give every column a field" if len(cells) < width else f"Quote a value with {self.delimiter!r}"
                cause = f"it has {len(cells)} fields where the header has {width}. {mend}"
                raise self._reading.error(cause, f"line {line}")
            if possible_sum:
                yield possible_sum
                possible_sum = None
            if has_labels and plain_name(cells[0][:100]) in _SUMS:
                sums_seen += 1
                if sums_seen == 1:
                    possible_sum = line, cells
                    continue
            yield line, cells
        if footer := possible_sum or footer:
            warning = f"The table ends in a note or a sum, from line {footer[0]}. That is left out."
            if warning not in self._reading.warnings:
                self._reading.warnings.append(warning)
