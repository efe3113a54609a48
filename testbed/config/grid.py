"""Expands settings with several values into a grid, and validates each point of it.

Settings take one pass through this package: `layers.py` merges the flags and `--config`, `axes.py` finds the lists,
and `settings.py` validates each combination.
"""

import math
import re
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple, Protocol

from testbed.config.axes import MAX_CONFIGURATIONS, Axis, axis_title, split_axes, split_group_key, with_chosen
from testbed.config.settings import FLAGS, Settings, idle_settings, json_value, validate_settings
from testbed.errors import InputError

# Configurations times rates times repeats.
MAX_RUNS = 100_000


class ChosenPolicies(Protocol):
    """What a grid asks about `--policy-param`. The policy layer lies above this one, so callers pass `PolicySpecs`."""

    @classmethod
    def named_in(cls, settings: Settings) -> "ChosenPolicies":
        """Finds the policies that the settings name, and does not look at their parameters."""

    @classmethod
    def of(cls, settings: Settings) -> "ChosenPolicies":
        """Finds the policies, and raises `InputError` for a parameter that they do not take."""

    def takes(self, key: str) -> bool:
        """Says whether `KIND.NAME` is a parameter of the chosen policy of that kind."""


class GridPoint(NamedTuple):
    """One configuration of a study."""

    settings: Settings
    # The values that set it apart from the others.
    label: dict[str, Any]


class SettingsGrid:
    """Every combination of the values that a command was given. Each method raises `InputError` for a bad value.

    A policy's parameter or a dependent setting is left out of the points that have no use for it.
    """

    def __init__(self, command: str, values: Mapping[str, Any], policies: type[ChosenPolicies]) -> None:
        self._command = command
        self._policies = policies
        self.fixed, self.axes = split_axes(values)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def points(self) -> list[GridPoint]:
        """Returns the distinct points, with the first setting varying slowest. Refuses a value that none uses."""
        if self.size > MAX_CONFIGURATIONS:
            raise InputError(f"The lists make a grid of over {MAX_CONFIGURATIONS:,} configurations. Shorten them.")
        points: dict[str, GridPoint] = {}
        never_used: set[Axis] = set()
        for combination in product(*self.axes.values()):
            chosen = dict(zip(self.axes, combination, strict=True))
            point, unused = self._resolve(chosen)
            if not points:
                _check_run_count(self.size, point.settings)
                never_used = unused
            never_used &= unused
            points.setdefault(repr(point.label), point)
        if never_used:
            self.refuse_unused(chosen)
        return list(points.values())

    def point(self, chosen: Mapping[Axis, Any]) -> GridPoint:
        """Returns the point with the `chosen` value on each axis."""
        point, _ = self._resolve(chosen)
        return point

    def unused(self, chosen: Mapping[Axis, Any]) -> set[Axis]:
        """Returns the settings and parameters that a point leaves out for having no effect."""
        _, unused = self._resolve(chosen)
        return unused

    def refuse_unused(self, chosen: Mapping[Axis, Any]) -> None:
        """Raises the `InputError` that says why a setting or a parameter has no effect at a point, if one has none."""
        self._policies.of(validate_settings(self._command, with_chosen(self.fixed, chosen)))

    def _resolve(self, chosen: Mapping[Axis, Any]) -> tuple[GridPoint, set[Axis]]:
        settings = validate_settings(self._command, with_chosen(self.fixed, chosen), allow_idle=True)
        settings, unused = self._without_unused(settings)
        label = {}
        for axis in chosen:
            name, _ = axis
            if axis not in unused and (name, None) not in unused:
                label[axis_title(axis)] = _label_value(settings, axis)
        return GridPoint(settings, label), unused

    def _without_unused(self, settings: Settings) -> tuple[Settings, set[Axis]]:
        unused: set[Axis] = set()
        # Dropping one setting can leave another idle.
        while idle := idle_settings(settings):
            settings = settings.replace(**{name: Settings.model_fields[name].default for name in idle})
            unused |= {(name, None) for name in idle}
        if parameters := settings.policy_param:
            policies = self._policies.named_in(settings)
            taken = {key: value for key, value in parameters.items() if policies.takes(key)}
            unused |= {("policy_param", key) for key in parameters.keys() - taken.keys()}
            settings = settings.replace(policy_param=taken or None)
        return settings, unused


def _check_run_count(configurations: int, settings: Settings) -> None:
    runs = configurations * max(1, len(settings.request_rate)) * settings.repeats
    if runs > MAX_RUNS:
        raise InputError(
            f"The lists, --request-rate and --repeats make {runs:,} runs, and a study has at most {MAX_RUNS:,}. "
            "Shorten a list, or lower --repeats."
        )


def _label_value(settings: Settings, axis: Axis) -> Any:
    """Returns a point's value on an axis as JSON, with text that spells a number as that number."""
    value = _value_on(settings, axis)
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", value):
        return float(value) if "." in value else int(value)
    return json_value(value)


def _value_on(settings: Settings, axis: Axis) -> Any:
    name, key = axis
    flag = FLAGS[name]
    value = getattr(settings, name)
    if key is not None and flag.holds_groups:
        index, group_key = split_group_key(key)
        return value[index][group_key]
    if key is not None:
        return value[key]
    if flag.holds_groups:
        return "; ".join(map(_pairs_text, value))
    if flag.repeatable:
        return ",".join(value)
    return value


def _pairs_text(group: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in group.items())
