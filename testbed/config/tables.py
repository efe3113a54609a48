"""Reads CSV tables as published, or as a spreadsheet saves them."""

import csv
import gzip
import io
import os
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from testbed.config.encoding import NotTextError, decode_text
from testbed.errors import InputError

MAX_BYTES = 512 << 20
_MAX_HEADER_LINE = 50
_MAX_HEADER_CHARACTERS = 100_000
_DELIMITERS = ",;\t|"
_CHUNK_SIZE = 1 << 22
_NONBLOCKING = getattr(os, "O_NONBLOCK", 0)
# Put after the last line. If it does not come back as a row, an open quote has swallowed it.
_SENTINEL_ROW = "\ufffe"

_UNPACK = "Unpack it, or pack the one file with gzip"
# By its first bytes, what a file that is no table is, and how to make one of it.
_OTHER_FILE_TYPES = {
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


class FileBytes(NamedTuple):
    """A file's bytes, with any gzip undone and as they are on disk."""

    content: bytes
    stored: bytes


def read_bytes(path: Path, flag: str) -> FileBytes:
    """Reads a file that may be gzipped. Raises `InputError`, also past `MAX_BYTES`."""
    try:
        stored = _read_file(path)
        return FileBytes(_gunzip(stored), stored)
    except (OSError, ValueError) as error:
        raise InputError(f"{flag} {path}: {getattr(error, 'strerror', None) or error}.".lstrip()) from error


def _read_file(path: Path) -> bytes:
    # Opening a pipe that nobody writes to would otherwise wait for ever.
    with open(path, "rb", opener=lambda name, mode: os.open(name, mode | _NONBLOCKING)) as file:
        if _NONBLOCKING:
            os.set_blocking(file.fileno(), True)
        if file.isatty():
            raise ValueError("it is a terminal. Name a file")
        _check_size(os.fstat(file.fileno()).st_size)
        return _read_within_limit(file)


def _gunzip(data: bytes) -> bytes:
    """Unpacks gzip data, and returns any other as it is."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)))
    except (OSError, EOFError, zlib.error):
        raise ValueError("its gzip data is damaged or cut short. Copy or pack it again") from None


def _read_within_limit(file: io.BufferedIOBase) -> bytes:
    content = io.BytesIO()
    while chunk := file.read(_CHUNK_SIZE):
        _check_size(content.tell() + len(chunk))
        content.write(chunk)
    return content.getvalue()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it holds over {MAX_BYTES >> 20} MiB, which is the limit. Cut it to the part that you need")


def as_text(content: bytes, path: Path, flag: str) -> str:
    """Returns a table's text, with every line end as a line feed. Raises `InputError` for another type of file."""
    if file_type := _other_file_type(content):
        raise InputError(f"{flag} {path}: it is {file_type}.".lstrip())
    try:
        text = decode_text(content)
    except NotTextError:
        raise InputError(f"{flag} {path}: it is not text. Save it as CSV in UTF-8.".lstrip()) from None
    # Joined files leave a byte-order mark where each began, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _other_file_type(content: bytes) -> str | None:
    if content[257:262] == b"ustar" and b"\0" in content[:257]:
        return f"a tar archive. {_UNPACK}"
    for magic, file_type in _OTHER_FILE_TYPES.items():
        if content.startswith(magic):
            return file_type
    return None


def lines_of(text: str) -> Iterator[str]:
    """Yields the lines with their ends. It splits a chunk at a time, so that a large text is not in memory twice."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _CHUNK_SIZE) + 1 or len(text)
        yield from io.StringIO(text[start:end])
        start = end


def plain_name(name: str) -> str:
    """Returns a column's name without its case, spaces and punctuation."""
    return "".join(filter(str.isalnum, name.lower()))


class Header(NamedTuple):
    """A line of a file, read as the names of its columns."""

    line: int
    delimiter: str
    # Up to the last column that has a name.
    names: list[str]


def possible_headers(lines: Iterable[str]) -> Iterator[Header]:
    """Yields each of the first lines, split at each delimiter.

    The caller picks the one whose names it knows. A CSV sniffer goes by the shape of the rows alone, and so takes
    a title that a spreadsheet has padded with delimiters for the header.
    """
    for number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
        if len(line) > _MAX_HEADER_CHARACTERS:
            continue
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            while names and not names[-1]:
                names.pop()
            if names:
                yield Header(number, delimiter, names)


def cells_below(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line and the cells of each row that is not empty. Raises `InputError`."""
    # A cell may hold a whole prompt.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    below = chain(islice(lines, header.line, None), [_SENTINEL_ROW])
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    try:
        for cells in reader:
            if cells and cells[-1].endswith(_SENTINEL_ROW):
                if cells != [_SENTINEL_ROW]:
                    raise csv.Error("a quote opens here and is never closed. Close it, or remove it")
            elif cells and (cells[0].strip() or "".join(cells).strip()):
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}.") from None
