"""Finds a user's policy: in a file, in a module, or by an entry point."""

import hashlib
import importlib
import inspect
import sys
import traceback
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from testbed.errors import InputError


def installed(kind: str) -> dict[str, str]:
    """The names that packages offer in the entry point group `testbed.<kind>`, each with its `module:Class`."""
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=f"testbed.{kind}")}


def file_of(name: str) -> Path | None:
    """The file in `FILE.py:Class`, if a name has that form."""
    place = name.rpartition(":")[0]
    return Path(place).expanduser().resolve() if place.endswith(".py") else None


def load_class(kind: str, name: str) -> tuple[type[Any], str | None]:
    """The class that `FILE.py:Class` or `module:Class` names, and its module's source. Raises `InputError`."""
    place, _, attribute = name.rpartition(":")
    path, source = file_of(name), None
    if path and not path.is_file():
        raise InputError(f"--{kind} {name}: there is no file {path}.")
    try:
        source = decode_source(path.read_bytes()) if path else None
        module = _run_file(path, source) if path and source is not None else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"--{kind} {name}: loading it raised {describe(error)}.") from error
    found: Any = module
    for part in attribute.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        own = [
            key
            for key, value in vars(module).items()
            if isinstance(value, type) and value.__module__ == module.__name__
        ]
        raise InputError(f"--{kind} {name}: {place} has no class {attribute}. It defines: {', '.join(own) or 'none'}.")
    return found, source or source_of(found)


def source_of(policy: type[Any]) -> str | None:
    try:
        return inspect.getsource(sys.modules[policy.__module__])
    except (KeyError, OSError, TypeError):
        return None


def names_used(policy: type[Any]) -> set[str]:
    """The attributes and globals that a class's methods mention."""

    def names(code: CodeType) -> set[str]:
        return {*code.co_names}.union(*(names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))

    members = (value for owner in policy.__mro__ for value in vars(owner).values())
    return set[str]().union(*(names(member.__code__) for member in members if inspect.isfunction(member)))


def describe(error: BaseException) -> str:
    """An exception, and the last line of code outside testbed that it passed through."""
    ours = {str(Path(__file__).parent.parent), "<frozen"}
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(tuple(ours))]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _run_file(path: Path, source: str) -> ModuleType:
    """A file runs once for each content that it has, so an edit takes effect in a long-lived process."""
    name = f"testbed_policy_{hashlib.sha256(f'{path}{source}'.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        # As for a script, the modules beside it can be imported.
        sys.path.append(str(path.parent))
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(path.parent))
    return sys.modules[name]
