"""The values that a search may give one setting. Each has a short list, so that no two trials differ by nothing."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args, get_origin

from testbed.config.axes import Axis, axis_title
from testbed.config.settings import definitions, settings_where
from testbed.policy.plugins.built_in import BUILT_IN

# The settings that are searched unless the user gives them: the token budget, the most sequences, and a prompt's chunk.
BUDGET, SEQS, CAP = DEFAULT_SEARCH = ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold")
_SEARCHABLE_GROUPS = ("Deployment", "Engine", "Policy", "Pools", "KV tier", "Admission", "Autoscaling")
SEARCHABLE = {name: (field, flag) for name, field, flag in definitions("tune") if flag.group in _SEARCHABLE_GROUPS}
_DOUBLING = settings_where(lambda flag: flag.search_doubles)
# A range of fractions is cut into this many steps.
_LEVELS = 16


@dataclass(frozen=True)
class Dimension:
    """One searched setting or policy parameter."""

    axis: Axis
    values: tuple[Any, ...]
    # Whether the values are numbers in order, so that neighbours behave alike.
    ordered: bool

    @classmethod
    def of(cls, axis: Axis, values: list[Any]) -> "Dimension":
        """Drops repeated values, and sorts numbers."""
        distinct = list({repr(value): value for value in values}.values())
        ordered = all(type(value) in (int, float) for value in values)
        if ordered and axis[0] == CAP:
            # 0 sets no limit on a chunk, so it is the largest.
            distinct.sort(key=lambda value: value or math.inf)
        elif ordered:
            distinct.sort()
        return cls(axis, tuple(distinct), ordered)

    @property
    def name(self) -> str:
        return axis_title(self.axis)


class UsualRange(NamedTuple):
    """What `--search NAME` tries if it is given no values."""

    # Whether it is a whole number, or None if its type does not tell.
    whole: bool | None = None
    bounds: tuple[float, ...] = ()
    choices: tuple[Any, ...] = ()

    @classmethod
    def of_type(cls, annotation: Any, bounds: tuple[float, ...] | None, choices: tuple[Any, ...]) -> "UsualRange":
        types = _plain_types(annotation)
        whole = None
        if (int in types) != (float in types):
            whole = int in types
        if not choices and bool in types:
            choices = (True, False)
        return cls(whole, bounds or (), choices)

    @classmethod
    def of_setting(cls, axis: Axis) -> "UsualRange":
        name, key = axis
        if key:
            return cls()
        if name in BUILT_IN:
            policies = BUILT_IN[name]
            return cls(choices=tuple(policy for policy in policies if not getattr(policies[policy], "oracle", False)))
        field, flag = SEARCHABLE[name]
        return cls.of_type(field.annotation, flag.search, _literal_choices(field.annotation))


def ladder(name: str, low: float, high: float, whole: bool = True) -> list[Any]:
    """Returns values from `low` to `high`, as people would write them.

    Whole numbers have three significant bits, or one for a setting that only doubles. Others have three digits.
    """
    if whole:
        leading_bits = (0b100,) if name in _DOUBLING else (0b100, 0b101, 0b110, 0b111)
        steps = {bits << shift >> 2 for bits in leading_bits for shift in range(42)}
        return sorted({math.ceil(low), math.floor(high)} | {step for step in steps if low <= step <= high})
    shares = [level / _LEVELS for level in range(_LEVELS + 1)]
    if 0 < 10 * low <= high:
        values = [low * (high / low) ** share for share in shares]
    else:
        values = [low + (high - low) * share for share in shares]
    return sorted({min(high, max(low, float(f"{value:.3g}"))) for value in values})


def _literal_choices(annotation: Any) -> tuple[Any, ...]:
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal:
            return get_args(member)
    return ()


def _plain_types(annotation: Any) -> set[type]:
    """Returns the classes that an annotation names, at any depth."""
    types = set()
    if isinstance(annotation, type):
        types.add(annotation)
    for argument in get_args(annotation):
        types |= _plain_types(argument)
    return types
