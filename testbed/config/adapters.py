"""`--lora-modules`: each adapter's name, and its folder, its hub id, or just a rank."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from testbed.errors import InputError

_MAX_RANK = 1024
_HOW = "write NAME=PATH, or NAME=RANK for a made-up adapter"


def named_adapters(value: Any) -> dict[str, str]:
    """From a mapping, text, vLLM's JSON objects, or a list of those. Raises `ValueError`."""
    named: dict[str, str] = {}
    for name, place in _items(value):
        if not (isinstance(name, str) and name and isinstance(place, str | os.PathLike | int) and str(place)):
            raise ValueError(_HOW)
        if name in named:
            raise ValueError(f"{name} is given twice")
        named[name] = os.path.expanduser(str(place))  # noqa: PTH111
        if (rank := rank_of(named[name])) is not None and not 1 <= rank <= _MAX_RANK:
            raise ValueError(f"a rank must be from 1 to {_MAX_RANK}")
    return named


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if isinstance(value, Mapping):
        is_one = {"name", "path"} <= value.keys() <= {"name", "path", "base_model_name"}
        return [(value["name"], value["path"])] if is_one else list(value.items())
    if isinstance(value, list | tuple):
        return [item for part in value for item in _items(part)]
    if not isinstance(value, str):
        raise ValueError(_HOW)
    return [part.partition("=")[::2] for part in re.split(r"\s+(?=[^\s=]+=)", value.strip())]


def rank_of(place: str) -> int | None:
    """Of a made-up adapter, which is on every linear layer."""
    return int(place) if re.fullmatch(r"[0-9]{1,9}", place) else None


def refusal(name: str, reason: object) -> InputError:
    return InputError(f"--lora-modules {name}: {reason}")
