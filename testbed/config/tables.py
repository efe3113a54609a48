"""Reads CSV tables as published, or as a spreadsheet saves them."""

import csv
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from testbed.errors import InputError

MAX_BYTES = 512 << 20
_LINES_BEFORE_HEADER = 50
_MAX_HEADER_CHARACTERS = 100_000
_PIECE = 1 << 22
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)
# Put after the last line. If it does not come back as a row, an open quote has swallowed it.
_LAST_ROW = "\ufffe"

_UNPACK = "Unpack it, or pack the one file with gzip"
_OTHER_FILES = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"%PDF-": "a PDF. Save the table as CSV",
    b"SQLite format 3": "an SQLite database. Export the table as CSV",
    b"ARROW1": "an Arrow file. Save it as CSV or Parquet",
    b"\x93NUMPY": "a NumPy array. Save it as CSV with a header",
    b"\x28\xb5\x2f\xfd": f"packed with zstd. {_UNPACK}",
    b"\xfd7zXZ": f"packed with xz. {_UNPACK}",
    b"7z\xbc\xaf": f"packed with 7-Zip. {_UNPACK}",
    b"\x1f\x8b": "gzipped twice. Unpack it once",
    **{b"BZh%d1AY" % level: f"packed with bzip2. {_UNPACK}" for level in range(1, 10)},
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"<!DOCTYPE html": "a web page. Download the raw file, or save the table as CSV",
    b"<?xml": "XML. Save the table as CSV",
}


def read_bytes(path: Path, flag: str) -> tuple[bytes, bytes]:
    """What a file holds once any gzip is undone, and its own bytes. Raises `InputError`, also past `MAX_BYTES`."""
    try:
        # Opening a pipe that nobody writes to would otherwise wait for ever.
        with open(path, "rb", opener=lambda name, mode: os.open(name, mode | _NO_WAIT)) as file:
            if _NO_WAIT:
                os.set_blocking(file.fileno(), True)
            if file.isatty():
                raise ValueError("it is a terminal. Name a file")
            _check_size(os.fstat(file.fileno()).st_size)
            stored = _bounded(file)
        if not stored.startswith(b"\x1f\x8b"):
            return stored, stored
        try:
            return _bounded(gzip.GzipFile(fileobj=io.BytesIO(stored))), stored
        except (OSError, EOFError, zlib.error):
            raise ValueError("its gzip data is damaged or cut short. Copy or pack it again") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{flag} {path}: {getattr(error, 'strerror', None) or error}.".lstrip()) from error


def _bounded(file: io.BufferedIOBase) -> bytes:
    content = io.BytesIO()
    while piece := file.read(_PIECE):
        _check_size(content.tell() + len(piece))
        content.write(piece)
    return content.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds over {MAX_BYTES >> 20} MiB, which is the limit. Cut it to the part that you need")


def as_text(content: bytes, path: Path, flag: str) -> str:
    """With every line end as a line feed. Raises `InputError` for what is plainly not text."""
    kind = next((kind for magic, kind in _OTHER_FILES.items() if content.startswith(magic)), None)
    if content[257:262] == b"ustar" and b"\0" in content[:257]:
        kind = f"a tar archive. {_UNPACK}"
    if kind is None:
        text = _decode(content)
        # A log may have a stray control character. Of random bytes, one in twelve is one.
        if len(_CONTROL.findall(start := text[:4096])) <= 2 + len(start) // 50:
            # Joined files leave a byte-order mark where each began, and DOS tools end a file with Ctrl-Z.
            return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
        kind = "not text. Save it as CSV in UTF-8"
    raise InputError(f"{flag} {path}: it is {kind}.".lstrip())


def _decode(content: bytes) -> str:
    if content.startswith((b"\xff\xfe\0\0", b"\0\0\xfe\xff")):
        return content.decode("utf-32", "replace")
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return content.decode("utf-16", "replace")
    even, odd = content[0:16:2], content[1:16:2]
    if odd and ((all(even) and not any(odd)) or (all(odd) and not any(even))):
        return content.decode("utf-16-le" if any(even) else "utf-16-be", "replace")
    try:
        return content.decode()
    except UnicodeDecodeError:
        # What Excel's plain "CSV" is in western locales. Numbers read the same in any code page.
        return content.removeprefix(b"\xef\xbb\xbf").decode("cp1252", "replace")


def lines_of(text: str) -> Iterator[str]:
    """With their ends. A piece at a time, so that a large text is not in memory twice."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _PIECE) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def plain_name(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


class Header(NamedTuple):
    line: int
    delimiter: str
    # Up to the last column that has one.
    names: list[str]


def possible_headers(lines: Iterable[str]) -> Iterator[Header]:
    """Each of the first lines, split at each delimiter."""
    for number, line in enumerate(islice(lines, _LINES_BEFORE_HEADER), 1):
        for delimiter in ",;\t|" if len(line) <= _MAX_HEADER_CHARACTERS else "":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            while names and not names[-1]:
                names.pop()
            if names:
                yield Header(number, delimiter, names)


def cells_below(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line on which it starts. Raises `InputError`."""
    # A cell may hold a whole prompt.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    below = chain(islice(lines, header.line, None), [_LAST_ROW])
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith(_LAST_ROW):
                if cells != [_LAST_ROW]:
                    raise csv.Error("a quote opens here and is never closed. Close it, or remove it")
            elif cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}.") from None
