"""Reading and writing small files: text, YAML, and the JSON of what is stored."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from testbed.errors import InputError

_DEEPEST, _MOST_REPEATED = 100, 100_000


def read_text(path: Path, flag: str) -> str:
    """A text file as UTF-8, or as UTF-16 if it is marked so. Raises `InputError`."""
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"{flag} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{flag} {path}: this is not UTF-8 text. Save it as UTF-8.") from error


def decode(data: bytes, errors: str = "strict") -> str:
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)


def read_mapping(path: Path, flag: str) -> dict[Any, Any]:
    """A YAML or JSON file of names and values. Raises `InputError` with the line of any fault."""
    import yaml

    text = read_text(path, flag)
    try:
        if text.lstrip().startswith("{") and path.suffix.lower() == ".json":
            content = json.loads(text)
        else:
            content = yaml.safe_load(text)
            if isinstance(root := yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
                # The parser would keep the last of two equal keys and drop the first in silence.
                keys = [key for key, _ in root.value]
                for index, key in enumerate(keys):
                    if any(key.value == earlier.value for earlier in keys[:index]):
                        line = key.start_mark.line + 1
                        raise InputError(f"{flag} {path}, line {line}: {key.value} is given twice. Keep one.")
    except json.JSONDecodeError as error:
        raise InputError(f"{flag} {path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{flag} {path}, line {line}: not valid YAML: {error.problem}.") from error
    except InputError:
        raise
    # A value that does not fit its tag, as in `!!bool x`, gives any of these.
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError) as error:
        raise InputError(f"{flag} {path}: not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{flag} {path}: it should hold one `name: value` pair a line.")
    if _is_endless(content, len(text) + _MOST_REPEATED):
        raise InputError(f"{flag} {path}: it is nested too deeply, or its aliases repeat without end. Write it out.")
    return content


def _is_endless(content: Any, most_values: int) -> bool:
    """With aliases, a few lines of YAML can hold themselves, or a billion values."""
    level = [content]
    for _ in range(_DEEPEST):
        parts = [
            own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list | tuple)
        ]
        if (most_values := most_values - sum(map(len, parts))) < 0:
            return True
        level = [item for own in parts for item in own]
    return bool(level)


def read_stored(file: Path, kind: str, newest: int) -> dict[str, Any]:
    """The JSON of a stored run or study. Raises `InputError` if it is missing, damaged, or from a newer release."""
    try:
        info = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}. Give the folder of one {kind}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is damaged: {error}.") from error
    if not isinstance(info, dict) or not isinstance(info.get("format_version"), int):
        raise InputError(f"{file} is not a testbed {kind}: it has no format_version.")
    if info["format_version"] > newest:
        raise InputError(f"{file} has format {info['format_version']}, from a newer release. Upgrade testbed.")
    return info


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """A text file that appears whole or not at all. Raises `InputError`."""
    draft = path.parent / f".{path.name}.{os.getpid()}"
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def trace_digest(path: Path) -> str | None:
    """Of a trace's file, or of a stored run's table of requests. None if there is no such file."""
    if path.is_dir() or path.name == "run.json":
        path = (path if path.is_dir() else path.parent) / "requests.parquet"
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None
