"""`--lora-modules`: each adapter's name, and its folder, its hub id, or just a rank."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from testbed.errors import InputError

_MAX_RANK = 1024
_FORMAT_HINT = "write NAME=PATH, or NAME=RANK for a made-up adapter"


def named_adapters(value: Any) -> dict[str, str]:
    """Reads adapters by name from a mapping, text, vLLM's JSON objects, or a list of those. Raises `ValueError`."""
    named: dict[str, str] = {}
    for name, source in _items(value):
        has_name = isinstance(name, str) and name
        has_source = isinstance(source, str | os.PathLike | int) and str(source)
        if not (has_name and has_source):
            raise ValueError(_FORMAT_HINT)
        if name in named:
            raise ValueError(f"{name} is given twice")
        named[name] = os.path.expanduser(str(source))  # noqa: PTH111
        rank = rank_of(named[name])
        if rank is not None and not 1 <= rank <= _MAX_RANK:
            raise ValueError(f"a rank must be from 1 to {_MAX_RANK}")
    return named


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if isinstance(value, Mapping):
        is_vllm_object = {"name", "path"} <= value.keys() <= {"name", "path", "base_model_name"}
        if is_vllm_object:
            return [(value["name"], value["path"])]
        return list(value.items())
    if isinstance(value, list | tuple):
        return [item for part in value for item in _items(part)]
    if not isinstance(value, str):
        raise ValueError(_FORMAT_HINT)
    return [split_pair(part) for part in re.split(r"\s+(?=[^\s=]+=)", value.strip())]


def split_pair(text: str) -> tuple[str, str]:
    """Splits `NAME=VALUE` at its first equals sign."""
    name, _, value = text.partition("=")
    return name, value


def rank_of(source: str) -> int | None:
    """Returns the rank of a made-up adapter, which is on every linear layer, or None for a folder or a hub id."""
    if re.fullmatch(r"[0-9]{1,9}", source):
        return int(source)
    return None


def adapter_error(name: str, reason: object) -> InputError:
    return InputError(f"--lora-modules {name}: {reason}")
