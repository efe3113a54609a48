"""Reading and writing small files: text, YAML, and the JSON of what is stored."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from testbed.config.encoding import NotTextError, decode_text
from testbed.errors import InputError

MAX_TEXT_BYTES = 512 << 20
# YAML is parsed in Python, at seconds for each megabyte.
MAX_YAML_CHARACTERS = 256 << 10
MAX_NESTING = 100


def read_text(path: Path, flag: str) -> str:
    """Returns the content of a text file. Raises `InputError`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"{flag} {path}: {error.strerror}.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(
            f"{flag} {path}: it is larger than {MAX_TEXT_BYTES >> 20} MiB. Check that it is the right file."
        )
    try:
        return decode_text(data)
    except NotTextError:
        raise InputError(f"{flag} {path}: this is not UTF-8 text. Save it as UTF-8.") from None


def read_mapping(path: Path, flag: str) -> dict[Any, Any]:
    """A YAML or JSON file of names and values. Raises `InputError` with the line of any fault."""
    import yaml

    text = read_text(path, flag)
    too_deep = f"{flag} {path}: it is nested more than {MAX_NESTING} levels deep. Flatten it."
    try:
        if text.lstrip().startswith("{") and path.suffix.lower() == ".json":
            content = json.loads(text)
        else:
            content = _parse_yaml(text, f"{flag} {path}")
    except json.JSONDecodeError as error:
        raise InputError(f"{flag} {path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{flag} {path}, line {line}: not valid YAML: {error.problem}.") from error
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(too_deep) from error
    # A value that does not fit its tag, as in `!!bool x`, gives any of these.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise InputError(f"{flag} {path}: not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{flag} {path}: it should hold one `name: value` pair a line.")
    if is_nested_too_deeply(content):
        raise InputError(too_deep)
    return content


def is_nested_too_deeply(content: Any) -> bool:
    """Whether lists and mappings go more than `MAX_NESTING` deep, which code that recurses could not follow."""
    level = [content]
    for _ in range(MAX_NESTING):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        level = [item for value in containers for item in (value.values() if isinstance(value, dict) else value)]
        if not level:
            return False
    return True


def _parse_yaml(text: str, source: str) -> Any:
    """Checks the size of a document before its aliases are followed. Raises `InputError`, and the parser's errors."""
    import yaml

    if len(text) > MAX_YAML_CHARACTERS:
        raise InputError(
            f"{source}: it is longer than {MAX_YAML_CHARACTERS:,} characters. Check that it is the right file."
        )
    root = yaml.compose(text, yaml.SafeLoader)
    # With aliases, a few lines can hold themselves, or a billion values.
    size = 0
    waiting = [root] if root else []
    while waiting:
        node = waiting.pop()
        size += len(node.value)
        if size > MAX_YAML_CHARACTERS:
            raise InputError(f"{source}: its aliases expand to over {MAX_YAML_CHARACTERS:,} characters. Use fewer.")
        if isinstance(node, yaml.MappingNode):
            waiting += [part for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
    if isinstance(root, yaml.MappingNode):
        # The parser would keep the last of two equal keys and drop the first in silence.
        seen = set()
        for key in (key for key, _ in root.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise InputError(f"{source}, line {key.start_mark.line + 1}: {key.value} is given twice. Keep one.")
            seen.add(key.value)
    return yaml.safe_load(text)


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


def unused_path(path: Path) -> Path:
    """Returns `path` if nothing has that name, and otherwise the first free one with -2, -3 and so on after its stem.

    Every file whose name the user did not give goes through this, so that it replaces nothing.
    """
    candidate, number = path, 1
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """Opens a text file whose content reaches `path` only once it is complete. Raises `InputError`."""
    with staging(path, "--out") as draft, draft.open("w", encoding="utf-8", errors="replace") as file:
        yield file


@contextmanager
def staging(path: Path, flag: str) -> Iterator[Path]:
    """Gives a temporary path to write, and afterwards delivers its content to `path`. Raises `InputError`.

    A plain file is replaced atomically and keeps its permissions. A link, FIFO or device is written through.
    """
    try:
        renames = _can_rename_over(path)
        with tempfile.TemporaryDirectory(prefix=".testbed-", dir=path.parent if renames else None) as folder:
            draft = Path(folder, path.name)
            yield draft
            if renames:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                draft.replace(path)
            else:
                with draft.open("rb") as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
    except OSError as error:
        raise InputError(f"{flag}: cannot write {path}: {error.strerror}.") from error


def _can_rename_over(path: Path) -> bool:
    """A rename would cut a link, remove a FIFO or a device, and ignore that a file is read-only."""
    if not os.path.lexists(path):
        return True
    status = path.lstat()
    is_plain_file = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
    return is_plain_file and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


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
