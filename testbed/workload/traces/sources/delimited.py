"""CSV and TSV files as named columns."""

from array import array
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import islice
from typing import Any

from testbed.config.tables import Header, cells_below, lines_of, plain_name, possible_headers
from testbed.errors import InputError
from testbed.workload.traces.context import ReadContext
from testbed.workload.traces.sources.base import SAMPLE_SIZE, Recogniser

_SUM_WORDS = {"total", "totals", "sum", "grandtotal"}
# A row's first line, and its cells. A plain tuple, since there may be millions.
_Row = tuple[int, list[str]]


class _RowKind(Enum):
    DATA = auto()
    # A comment, a ruled line or a repeat of the header.
    IGNORED = auto()
    # A note or a sum, which no data may follow.
    FOOTER = auto()


class DelimitedSource:
    """Delimited text, whose header may stand below a title."""

    def __init__(self, context: ReadContext, text: str, recognise: Recogniser) -> None:
        context.check_count(text.count("\n") - 1, "lines")
        self._context = context
        self._text = text
        self._recognise = recognise
        header = max(possible_headers(lines_of(text)), key=self._header_score, default=None)
        if header is None:
            raise context.error("it has no header. Save it as CSV, with the columns' names in the first line")
        self._header = header
        self.names = header.names
        self.delimiter = header.delimiter
        self.kind = "TSV" if header.delimiter == "\t" else "CSV"
        self._plain_names = [plain_name(name) for name in self.names]
        self._first_column_roles = recognise(self.names[:1])
        self._line_by_row = array("q")

    def _header_score(self, header: Header) -> tuple[int, bool, int]:
        """Ranks a possible header; the first of the best is taken.

        Even one with no known name is of use, to tell the user which columns were found.
        """
        num_roles = len(self._recognise(header.names))
        if len(header.names) == 1:
            num_roles = 0
        has_letters = any(map(str.isalpha, "".join(header.names)))
        return num_roles, has_letters, len(header.names)

    def columns(self, indices: Sequence[int]) -> list[list[Any]]:
        columns: list[list[Any]] = [[] for _ in indices]
        appends = [(column.append, index) for column, index in zip(columns, indices, strict=True)]
        self._line_by_row = lines = array("q")
        for line, cells in self._data_rows():
            lines.append(line)
            for append, index in appends:
                append(cells[index])
        return columns

    def sample(self, index: int) -> list[Any]:
        return [cells[index] for cells in self._first_rows]

    def place(self, row: int) -> str:
        return f"line {self._line_by_row[row]}"

    @cached_property
    def _first_rows(self) -> list[list[str]]:
        return [cells for _, cells in islice(self._data_rows(), SAMPLE_SIZE)]

    def _data_rows(self) -> Iterator[_Row]:
        """Yields the rows below the header, less comments, repeats of the header and a footer."""
        width = len(self.names)
        footer: _Row | None = None
        # A tenant or a session may be called Total, so such a row is a sum only if it is the only one and the last.
        starts_with_label = bool(self._first_column_roles & {"tenant", "session"})
        possible_sum: _Row | None = None
        has_seen_sum = False
        for row in cells_below(self._context.path, lines_of(self._text), self._header):
            cells = row[1]
            # Most rows start with a time or a count, and need no closer look.
            if not cells[0][:1].isdigit():
                kind = self._classify(cells)
                if kind is _RowKind.FOOTER:
                    footer = footer or row
                if kind is not _RowKind.DATA:
                    continue
            if footer:
                raise self._misplaced_footer_error(*footer)
            if len(cells) != width:
                self._check_width(*row)
            if possible_sum:
                yield possible_sum
                possible_sum = None
            if starts_with_label and not has_seen_sum and plain_name(cells[0][:100]) in _SUM_WORDS:
                possible_sum = row
                has_seen_sum = True
            else:
                yield row
        if footer := possible_sum or footer:
            self._warn_of_footer(footer[0])

    def _classify(self, cells: list[str]) -> _RowKind:
        width = len(self.names)
        first_word = plain_name(cells[0][:100])
        if first_word == self._plain_names[0] and [plain_name(cell) for cell in cells[:width]] == self._plain_names:
            return _RowKind.IGNORED
        # A prompt may look like anything.
        if len(cells) == width and self._first_column_roles & {"prompt", "answer"}:
            return _RowKind.DATA
        has_one_cell = width > 1 and not "".join(cells[1:]).strip()
        is_comment = cells[0].startswith("#") and (has_one_cell or not cells[0][1:2].isalnum())
        is_ruled_line = not "".join(cells).strip("-+=:| ")
        if is_comment or is_ruled_line:
            return _RowKind.IGNORED
        is_sum = first_word in _SUM_WORDS and self._first_column_roles <= {"time", "id"}
        if has_one_cell or is_sum:
            return _RowKind.FOOTER
        return _RowKind.DATA

    def _check_width(self, line: int, cells: list[str]) -> None:
        """Refuses a row that is narrower than the header, or that has a value beyond it."""
        width = len(self.names)
        if len(cells) < width:
            hint = "Give every column a field"
        elif "".join(cells[width:]).strip():
            hint = f"Quote a value with {self.delimiter!r}"
        else:
            return
        raise self._context.error(f"it has {len(cells)} fields where the header has {width}. {hint}", f"line {line}")

    def _misplaced_footer_error(self, line: int, cells: list[str]) -> InputError:
        note = cells[0].strip()[:40]
        cause = f"{note!r} stands among the {self._context.items} and is not one. Remove that line"
        return self._context.error(cause, f"line {line}")

    def _warn_of_footer(self, line: int) -> None:
        warning = f"The table ends in a note or a sum, from line {line}. That is left out."
        # The rows may be read more than once.
        if warning not in self._context.warnings:
            self._context.warnings.append(warning)
