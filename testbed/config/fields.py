"""What a setting's definition is made of: where it is offered, and the kinds of value that it takes."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from testbed.config.adapters import named_adapters
from testbed.config.distributions import parse_lengths, parse_pauses
from testbed.config.files import MAX_NESTING, is_nested_too_deeply
from testbed.config.units import parse_duration_ns

SEARCHES = ("tune", "plan")
SIMULATED = ("sim", *SEARCHES)
# `calibrate` takes these to describe the server whose results it fits.
PRICED = (*SIMULATED, "calibrate")
SINGLE_RUNS = ("sim", "real")
STUDIES = (*SINGLE_RUNS, *SEARCHES)
# `llm` is the `testbed.LLM` class, which has an engine but no load.
ENGINES = (*STUDIES, "llm", "calibrate", "serve")
MEASURED = ("real", "llm")
# Those that can talk to a server.
REMOTE = ("real", "calibrate", "tune")
LOADS = (*STUDIES, "workload")
PACED = (*SINGLE_RUNS, "workload")

# A list is one value of these. A list of lists makes a grid.
ONE_VALUE = ("slo", "tenant", "pool", "fail_at", "policy_param", "search", "objective", "lora_modules")

_BEFORE_A_NAME = re.compile(r"[,;\s]+(?=[\w.-]+=)")


class Group(BaseModel):
    """Some of the settings. None stands for a default that depends on others."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


@dataclass(frozen=True)
class Flag:
    """Where a setting is offered, and under what other spellings."""

    group: str
    commands: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    # The tuner's range for it, unless `--search` gives another.
    search: tuple[float, float] | None = None
    # It does nothing unless one of these is set. Each is a setting's name, or `name=value`.
    needs: tuple[str, ...] = ()
    metavar: str | None = None


def setting(default: Any, help_text: str, flag: Flag, **bounds: Any) -> Any:
    field = Field(default, description=help_text, **bounds)
    field.metadata.append(flag)
    return field


def listed(value: Any) -> list[Any]:
    """One value, a list, or text with commas, as a flat list."""
    if value is None:
        return []
    items = value if isinstance(value, list | tuple) else [value]
    parts = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
    return [part.strip() if isinstance(part, str) else part for part in parts]


def pairs(value: Any) -> dict[str, Any]:
    """A mapping, a JSON object, text such as `gpu=a100 replicas=2`, or a list of those. Raises `ValueError`."""
    items: list[tuple[Any, Any]]
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple):
        items = [item for part in value for item in pairs(part).items()]
    elif isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            items = list(json.loads(value).items())
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        if is_nested_too_deeply(items):
            raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    elif isinstance(value, str) and re.match(r"\s*[\w.-]+=", value):
        items = [part.partition("=")[::2] for part in _BEFORE_A_NAME.split(value.strip())]
    else:
        raise ValueError("write NAME=VALUE, and several with spaces between them")
    named: dict[str, Any] = {}
    for key, item in items:
        if (name := str(key).strip().lstrip("-").replace("-", "_")) in named:
            raise ValueError(f"{name} is given twice")
        named[name] = item
    return named


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


def _path_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _duration(value: Any) -> str:
    parse_duration_ns(str(value))
    return str(value)


def _delay(value: Any) -> str:
    parse_duration_ns(str(value), allow_zero=True)
    return str(value)


def _lengths(value: Any) -> int | str:
    spread = parse_lengths(str(int(value) if isinstance(value, float) and value.is_integer() else value))
    return int(spread.low) if spread.low == spread.high else str(value).strip()


def _pauses(value: Any) -> str:
    parse_pauses(str(value))
    return str(value)


def _policy(value: Any) -> Any:
    if not isinstance(value, str | type):
        raise ValueError("it takes a name, FILE.py:Class, or in Python a class")
    return value


def _each_pairs(value: Any) -> list[dict[str, Any]]:
    return [pairs(item) for item in (value if isinstance(value, list | tuple) else [] if value is None else [value])]


Count = Annotated[int, BeforeValidator(_no_bool)]
Number = Annotated[float, BeforeValidator(_no_bool)]
PathText = Annotated[str, BeforeValidator(_path_text), Field(min_length=1)]
Duration = Annotated[str, BeforeValidator(_duration)]
# A duration that may be zero.
Delay = Annotated[str, BeforeValidator(_delay)]
Lengths = Annotated[int | str, BeforeValidator(_lengths)]
Pauses = Annotated[str, BeforeValidator(_pauses)]
PolicyName = Annotated[str | type[Any], BeforeValidator(_policy)]
Texts = Annotated[tuple[str, ...], BeforeValidator(listed)]
Pairs = Annotated[dict[str, Any], BeforeValidator(pairs)]
Adapters = Annotated[dict[str, str], BeforeValidator(named_adapters)]
PairsList = Annotated[tuple[dict[str, Any], ...], BeforeValidator(_each_pairs)]
