"""A setting with several values makes a grid, and each combination is one arm of the study."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from testbed.config.fields import ONE_VALUE, listed, pairs
from testbed.config.settings import (
    Settings,
    canonical,
    definitions,
    flag_name,
    idle_settings,
    json_value,
    parse_settings,
)
from testbed.errors import InputError
from testbed.policy.plugins.registry import PolicySpecs

MAX_CONFIGURATIONS = 10_000
# Configurations times rates times repeats.
MAX_RUNS = 100_000
_NEVER_AXES = ("request_rate", "out", "repeats", "ray_address", "search", "objective", "api_key", "launch")
_OF_GROUPS = ("pool", "tenant")
_OF_PAIRS = [name for name, _, flag in definitions() if flag.metavar == "PAIRS" and name not in _OF_GROUPS]
# A setting's name, and for one value of a setting that holds pairs, its key. In a pool or a tenant the key starts
# with that one's number, as in `2.replicas`.
Axis = tuple[str, str | None]


class GridPoint(NamedTuple):
    settings: Settings
    # The values that set it apart from the others.
    label: dict[str, Any]


def arms_of(command: str, values: Mapping[str, Any]) -> list[GridPoint]:
    """The first setting varies slowest. Raises `InputError`.

    A parameter or a dependent setting is left out of the arms that have no use for it, if any arm has.
    """
    fixed, axes = split_axes(values)
    if (configurations := math.prod(map(len, axes.values()))) > MAX_CONFIGURATIONS:
        raise InputError(f"The lists make a grid of over {MAX_CONFIGURATIONS:,} configurations. Shorten them.")
    arms: dict[str, GridPoint] = {}
    never_used: set[Axis] | None = None
    for combination in product(*axes.values()):
        arm, unused = grid_point(command, fixed, chosen := dict(zip(axes, combination, strict=True)))
        if not arms:
            _check_run_count(configurations, arm.settings)
        never_used = unused if never_used is None else never_used & unused
        arms.setdefault(repr(arm.label), arm)
    if never_used:
        PolicySpecs.of(parse_settings(command, with_chosen(fixed, chosen)))
    return list(arms.values())


def _check_run_count(configurations: int, settings: Settings) -> None:
    runs = configurations * max(1, len(settings.request_rate)) * settings.repeats
    if runs > MAX_RUNS:
        raise InputError(
            f"The lists, --request-rate and --repeats make {runs:,} runs, and a study has at most {MAX_RUNS:,}. "
            "Shorten a list, or lower --repeats."
        )


def check_list_length(name: str, values: Any) -> None:
    """Refuses a list of too many values, before a `range` is written out. Raises `InputError`."""
    if isinstance(values, range | list | tuple) and values[MAX_CONFIGURATIONS:]:
        raise InputError(f"{flag_name(name)} has over {MAX_CONFIGURATIONS:,} values. Shorten the list.")


def split_axes(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[Axis, list[Any]]]:
    """The settings that have one value, and the others."""
    fixed = canonical(values)
    axes = {axis: choices for name in list(fixed) for axis, choices in _axes(fixed, name)}
    for name, key in axes:
        if key is None:
            del fixed[name]
        elif name not in _OF_GROUPS:
            del fixed[name][key]
    return fixed, axes


def grid_point(command: str, fixed: Mapping[str, Any], chosen: Mapping[Axis, Any]) -> tuple[GridPoint, set[Axis]]:
    """Also returns what it left out for having no use."""
    settings, unused = _without_unused(parse_settings(command, with_chosen(fixed, chosen), allow_idle=True))
    shown = (axis for axis in chosen if axis not in unused and (axis[0], None) not in unused)
    return GridPoint(settings, {axis_title(axis): _value(settings, axis) for axis in shown}), unused


def _axes(values: dict[str, Any], name: str) -> Iterator[tuple[Axis, list[Any]]]:
    """Also turns the text of a setting that holds pairs into a mapping, and a list of one into its value."""
    value = values[name]
    if name in _NEVER_AXES or value is None:
        return
    if name in ONE_VALUE and name != "policy_param":
        items = list(value) if isinstance(value, list | tuple) else [value]
        if items and all(isinstance(item, list | tuple) for item in items):
            yield (name, None), items
        elif name in _OF_GROUPS:
            yield from _axes_in_groups(name, items)
    elif name in _OF_PAIRS and (name == "policy_param" or not isinstance(value, list | tuple)):
        try:
            values[name] = pairs(value)
        except ValueError:
            return
        for key, inner in values[name].items():
            if len(choices := _choices(name, inner)) > 1 or isinstance(inner, list | tuple):
                yield (name, key), choices
    elif len(choices := list(value) if name in _OF_PAIRS else _choices(name, value)) > 1:
        yield (name, None), choices
    elif choices:
        values[name] = choices[0]


def _axes_in_groups(name: str, items: list[Any]) -> Iterator[tuple[Axis, list[Any]]]:
    for number, item in enumerate(items, 1):
        try:
            own = pairs(item)
        except ValueError:
            return
        for key, inner in own.items():
            if key not in ("name", *ONE_VALUE) and (len(choices := _choices(name, inner)) > 1 or type(inner) is list):
                yield (name, f"{number}.{key}"), choices


def _choices(name: str, value: Any) -> list[Any]:
    check_list_length(name, value)
    value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, range) else value
    if isinstance(value, str) and ("," not in value or "=" in value or "{" in value or _exists(value)):
        return [value]
    choices = list(value) if isinstance(value, list | tuple) else listed([value])
    check_list_length(name, choices)
    if not choices or any(re.fullmatch(r"|0[0-9]+", choice) for choice in choices if isinstance(choice, str)):
        raise InputError(
            f"{flag_name(name)} {str(value)[:80]}: commas separate the values of a grid. Check each value."
        )
    return choices


def _exists(text: str) -> bool:
    try:
        return any(Path(path).expanduser().exists() for path in (text, text.rpartition(":")[0]) if path)
    except (OSError, ValueError, RuntimeError):
        return False


def with_chosen(fixed: Mapping[str, Any], chosen: Mapping[Axis, Any]) -> dict[str, Any]:
    values = dict(fixed)
    for (name, key), value in chosen.items():
        if key is not None and name in _OF_GROUPS:
            number, _, key = key.partition(".")
            items = values[name] if isinstance(values[name], list | tuple) else [values[name]]
            values[name] = [pairs(own) | ({key: value} if n == int(number) else {}) for n, own in enumerate(items, 1)]
        else:
            values[name] = value if key is None else (values.get(name) or {}) | {key: value}
    return values


def _without_unused(settings: Settings) -> tuple[Settings, set[Axis]]:
    unused: set[Axis] = set()
    while idle := idle_settings(settings):
        settings = settings.replace(**{name: Settings.model_fields[name].default for name in idle})
        unused |= {(name, None) for name in idle}
    if parameters := settings.policy_param:
        takes = PolicySpecs.named_in(settings).takes
        unused |= {("policy_param", key) for key in parameters if not takes(key)}
        settings = settings.replace(
            policy_param={key: value for key, value in parameters.items() if takes(key)} or None
        )
    return settings, unused


def axis_title(axis: Axis) -> str:
    name, key = axis
    return name if key is None else key if name == "policy_param" else f"{name}.{key}"


def _value(settings: Settings, axis: Axis) -> Any:
    name, key = axis
    value = getattr(settings, name)
    if key is not None and name in _OF_GROUPS:
        number, _, key = key.partition(".")
        value = value[int(number) - 1][key]
    elif key is not None:
        value = value[key]
    elif name in _OF_GROUPS:
        value = "; ".join(" ".join(f"{key}={own}" for key, own in group.items()) for group in value)
    elif name in ONE_VALUE:
        value = ",".join(value)
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", value):
        return float(value) if "." in value else int(value)
    return json_value(value)
