"""Reads CSV tables as published, or as a spreadsheet saves them."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from testbed.config.files import decode
from testbed.errors import InputError

_LINES_BEFORE_HEADER = 20


def read_lines(path: Path, flag: str) -> tuple[list[str], bytes]:
    """The lines of a text file, gzipped or not, and its bytes. Raises `InputError`."""
    try:
        data = path.read_bytes()
        # Bytes that are not UTF-8 can only be in titles and notes.
        text = decode(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{flag} {path}: {getattr(error, 'strerror', None) or error}.".lstrip()) from error
    return io.StringIO(text, newline=None).readlines(), data


def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


class Table:
    """Finds the header below any title, and the delimiter. Raises `InputError` that ends in `expected`."""

    def __init__(self, path: Path, lines: list[str], required: Sequence[str], expected: str) -> None:
        self._path = path
        self._lines = lines
        for number, line in enumerate(lines[:_LINES_BEFORE_HEADER], 1):
            for delimiter in ",;\t|":
                header = [plain(cell) for cell in line.split(delimiter)]
                if all(plain(name) in header for name in required):
                    self._header_line, self.delimiter, self._header = number, delimiter, header
                    if twice := next((name for name in header if name and header.count(name) > 1), None):
                        raise self.fault(number, f"the column {twice} is there twice")
                    return
        raise self.fault(1, f"no header has the columns {', '.join(required)}. {expected}")

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row that is not empty: its line number, and its cells by the `plain` names of their columns."""
        header = self._header
        named = max(index for index, name in enumerate(header, 1) if name)
        reader = csv.reader(self._lines[self._header_line :], delimiter=self.delimiter, skipinitialspace=True)
        try:
            for raw_cells in reader:
                cells = [cell.strip() for cell in raw_cells]
                if not any(cells):
                    continue
                if len(cells) < named or any(cells[named:]):
                    raise csv.Error(f"it has {len(cells)} fields where the header has {named}")
                yield self._header_line + reader.line_num, dict(zip(header, cells, strict=False))
        except csv.Error as error:
            raise self.fault(self._header_line + reader.line_num, error) from None

    def fault(self, line: int, cause: object) -> InputError:
        return InputError(f"{self._path}, line {line}: {cause}.")
