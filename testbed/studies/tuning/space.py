"""What the tuner may change. Every setting has a short list of values, so that no two trials differ by nothing."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from testbed.config.axes import Axis, axis_title
from testbed.config.engines.defaults import TESTBED_DEFAULTS
from testbed.config.engines.registry import engine_profile
from testbed.config.grid import GridPoint, SettingsGrid
from testbed.config.launch import placeholders
from testbed.config.settings import Settings, canonical, definitions, flag_name, json_value, settings_where
from testbed.errors import InputError, choices_hint
from testbed.models.spec import find_model
from testbed.policy.plugins.built_in import BUILT_IN
from testbed.policy.plugins.registry import PolicySpec, PolicySpecs

BUDGET, SEQS, CAP = DEFAULT_SEARCH = ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold")
_SEARCHABLE = ("Deployment", "Engine", "Policy", "Pools", "KV tier", "Admission", "Autoscaling")
_DEFINITIONS = {name: (field, flag) for name, field, flag in definitions("tune") if flag.group in _SEARCHABLE}
_DOUBLING = settings_where(lambda flag: flag.search_doubles)
_RESOLVED_BY_ENGINE = settings_where(lambda flag: flag.resolved_by_engine)
_LEVELS = 16
_NUMBER = r"\s*([0-9]{1,12}(?:\.[0-9]{1,12})?(?:e-?[0-9])?)\s*"
# The simulator cannot run out of memory, so it cannot show that more is safe.
SAFE_UTILIZATION = 0.95
Values = dict[str, Any]


@dataclass(frozen=True)
class Dimension:
    axis: Axis
    values: tuple[Any, ...]
    ordered: bool

    @property
    def name(self) -> str:
        return axis_title(self.axis)


class Space:
    """A setting that the user gave one value stays fixed, and one given several is searched over those."""

    def __init__(self, values: Mapping[str, Any], command: str = "tune") -> None:
        """Raises `InputError`."""
        self.warnings: list[str] = []
        self._grid = SettingsGrid(command, values, PolicySpecs)
        # The settings that are searched without bounds from the user.
        self._unbounded: set[str] = set()
        self._fixed = self._grid.fixed
        listed = self._grid.axes
        self.defaults = self._grid.point(
            {axis: choices[0] for axis, choices in listed.items() if _lacks_default(axis)}
        ).settings
        self._asked = {axis: self._listed(axis, choices) for axis, choices in listed.items()}
        for text in self.defaults.search:
            self._add(text)
        self.dimensions = list(self._asked.values())
        self._refuse_idle()

    @property
    def is_default(self) -> bool:
        return all(name in DEFAULT_SEARCH for name, _ in self._asked)

    def complete(self, engine: Mapping[str, Any], longest_prompt: int) -> None:
        """Adds the settings that are searched by default, given the `engine` that the defaults resolve to."""
        usual, launch = {}, self.defaults.launch
        for name in (own for own in DEFAULT_SEARCH if not launch or own in placeholders(launch)):
            if self._fixed.get(name) is None and (name != CAP or engine.get("enable_chunked_prefill", True)):
                ladder = set(_ladder(name, *(_DEFINITIONS[name][1].search or ())))
                if name == CAP:
                    usual[name, None] = Dimension(
                        (name, None), (*sorted(v for v in ladder if v < longest_prompt), 0), True
                    )
                else:
                    least = (self.defaults.max_num_seqs or 0) if name == BUDGET else 0
                    least = (
                        longest_prompt + 1
                        if name == BUDGET and not engine.get("enable_chunked_prefill", True)
                        else least
                    )
                    ladder = {value for value in ladder if value >= least} | {engine.get(name, max(ladder))}
                    usual[name, None] = Dimension((name, None), tuple(sorted(ladder)), True)
        usual = {axis: dimension for axis, dimension in usual.items() if len(dimension.values) > 1}
        self.dimensions = list((usual | self._asked).values())

    def default_values(self, engine: Mapping[str, Any]) -> Values:
        choices = PolicySpecs.named_in(self.defaults)
        values = {}
        for dimension in self.dimensions:
            name, key = dimension.axis
            if key is None:
                value = engine.get(name) if name in _RESOLVED_BY_ENGINE else getattr(self.defaults, name)
                if name == "gpu_memory_utilization":
                    value = self._default_utilization()
                values[name] = choices[name].name if name == "preemption" else value
            elif name != "policy_param":
                values[dimension.name] = (getattr(self.defaults, name) or {}).get(key)
            elif choices.takes(key):
                kind, _, parameter = key.partition(".")
                values[key] = (self.defaults.policy_param or {}).get(key, choices[kind].parameters[parameter].default)
        return json_value(values)

    def _default_utilization(self) -> float | None:
        """Returns None where it is a launched server's or a profile's."""
        settings = self.defaults
        if settings.launch or settings.profile:
            return None
        defaults = engine_profile(settings).defaults(settings) if settings.backend == "sim" else TESTBED_DEFAULTS
        return defaults.gpu_memory_utilization

    def allows(self, name: str, value: Any) -> bool:
        """Says whether a value is within the search. The engine's own default is, unless the user gave bounds."""
        is_default = value is None or (name == "gpu_memory_utilization" and value == self._default_utilization())
        if is_default and name in self._unbounded:
            return True
        if value is None and name in DEFAULT_SEARCH:
            return (name, None) not in self._asked
        return all(value in json_value(dimension.values) for dimension in self.dimensions if dimension.name == name)

    def at(self, values: Values) -> GridPoint:
        """The settings, and the values that have any effect. Raises `InputError`."""
        values = dict(values)
        budget = values.get(BUDGET) or self.defaults.max_num_batched_tokens or math.inf
        if values.get(SEQS):
            values[SEQS] = min(values[SEQS], budget)
        arm = self._grid.point({d.axis: values[d.name] for d in self.dimensions if values.get(d.name) is not None})
        if values.get(CAP) and (values[CAP] >= budget or not _chunks(arm.settings)):
            return self.at(values | {CAP: 0})
        return arm

    def _refuse_idle(self) -> None:
        """A setting must have an effect with the others' first values, or with another value of one of them."""
        first = {dimension.axis: dimension.values[0] for dimension in self.dimensions}
        others = (first | {d.axis: value} for d in self.dimensions for value in d.values[1:])
        if idle := set.intersection(*(self._grid.unused(own) for own in (first, *others))):
            last = {d.axis: d.values[-1] if d.axis in idle else d.values[0] for d in self.dimensions}
            for own in (first, last):
                self._grid.refuse_unused(own)

    def _listed(self, axis: Axis, choices: Sequence[Any]) -> Dimension:
        """Each value is checked by itself, so that a mistyped one is refused and not just a failed trial."""
        name, key = axis
        if name not in _DEFINITIONS or name in ("model", "pool"):
            raise InputError(f"{flag_name(name)} takes one value in a search: it is part of the question.")
        if key is None:
            parsed = [
                getattr(self.defaults.overridden({name: each}, [name], "--search", True), name) for each in choices
            ]
            for policy in parsed if name in BUILT_IN else ():
                PolicySpec.named(name, policy)
        else:
            parsed = [_number(each) for each in choices]
        if name == "gpu_memory_utilization" and self.defaults.backend == "sim" and max(parsed) > SAFE_UTILIZATION:
            self.warnings.append(
                f"The simulator cannot run out of memory, so {flag_name(name)} stops at {SAFE_UTILIZATION}."
            )
            parsed = [min(each, SAFE_UTILIZATION) for each in parsed]
        ordered = all(type(each) in (int, float) for each in parsed)
        unique = list({repr(each): each for each in parsed}.values())
        return Dimension(
            axis,
            tuple(sorted(unique, key=lambda v: v or (math.inf if name == CAP else 0)) if ordered else unique),
            ordered,
        )

    def _add(self, text: str) -> None:
        title, _, given = (part.strip() for part in text.partition("="))
        head, dot, key = title.replace("-", "_").lstrip("_").partition(".")
        (head,) = canonical({head: None})
        axis: Axis = ("policy_param", f"{head}.{key}") if dot and head in BUILT_IN else (head, key or None)
        if axis[0] not in _DEFINITIONS:
            raise InputError(
                f"--search {text[:60]}: there is no such setting to search. {choices_hint(head, _DEFINITIONS)}"
            )
        own = self._fixed.get(axis[0])
        if axis in self._asked or (own is not None and (axis[1] is None or axis[1] in own)):
            raise InputError(f"--search {title}: that setting is given already. Keep one.")
        notes = (
            list(self._parameter_notes(axis[1] or "", title)) if axis[0] == "policy_param" else [_setting_note(axis)]
        )
        whole, bounds, choices = notes[0]
        if match := re.fullmatch(f"{_NUMBER}(?::|\\.\\.|-){_NUMBER}", given):
            bounds, choices = (float(match[1]), float(match[2])), ()
            whole = match[1].isdigit() and match[2].isdigit() if whole is None else whole
            if bounds[0] >= bounds[1]:
                raise InputError(f"--search {text[:60]}: write the lower bound first.")
        elif given:
            choices = tuple(part.strip() for part in given.split(","))
        elif axis[0] in DEFAULT_SEARCH:
            return
        elif not (bounds or choices):
            raise InputError(f"--search {title} has no usual range. Write {title}=LOW:HIGH or {title}=A,B.")
        else:
            self._unbounded.add(axis[0])
            if axis[0] == "block_size" and self._simulates_latent_attention():
                bounds = (engine_profile(self.defaults).latent_block_size_multiple, bounds[1])
        self._asked[axis] = self._listed(axis, choices or _ladder(axis[0], bounds[0], bounds[1], bool(whole)))
        if _lacks_default(axis):
            self.defaults = self._grid.point(
                {own: self._asked[own].values[0] for own in self._asked if _lacks_default(own)}
            ).settings

    def _simulates_latent_attention(self) -> bool:
        settings = self.defaults
        is_priced = settings.backend == "sim" and not (settings.launch or settings.profile)
        return is_priced and find_model(settings.model).use_mla

    def _parameter_notes(
        self, key: str, title: str
    ) -> Iterator[tuple[bool | None, tuple[float, ...], tuple[Any, ...]]]:
        kind, _, name = key.partition(".")
        searched = self._asked.get((kind, None))
        policies = (
            [PolicySpec.named(kind, each) for each in searched.values]
            if searched
            else [PolicySpecs.named_in(self.defaults)[kind]]
        )
        found = [policy.parameters[name] for policy in policies if name in policy.parameters]
        if not found:
            names = " or ".join(policy.name for policy in policies)
            raise InputError(f"--search {title}: --{kind} {names} has no such parameter. Name the policy before it.")
        for own in found:
            yield (
                _is_whole(own.annotation),
                own.search[:2] if own.search else (),
                own.choices or _switch(own.annotation),
            )


def _lacks_default(axis: Axis) -> bool:
    return axis[1] is not None and axis[0] != "policy_param"


def _setting_note(axis: Axis) -> tuple[bool | None, tuple[float, ...], tuple[Any, ...]]:
    """Whether it is a whole number, its usual range, and its choices."""
    name, key = axis
    field, flag = _DEFINITIONS[name]
    if key:
        return None, (), ()
    if name in BUILT_IN:
        return None, (), tuple(own for own, policy in BUILT_IN[name].items() if not getattr(policy, "oracle", False))
    kinds = (field.annotation, *get_args(field.annotation))
    literal = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
    return _is_whole(field.annotation), flag.search or (), literal or _switch(field.annotation)


def _kinds(annotation: Any) -> set[Any]:
    return {annotation if isinstance(annotation, type) else None}.union(*map(_kinds, get_args(annotation)))


def _is_whole(annotation: Any) -> bool | None:
    return {(True, False): True, (False, True): False}.get((int in _kinds(annotation), float in _kinds(annotation)))


def _switch(annotation: Any) -> tuple[bool, ...]:
    return (True, False) if bool in _kinds(annotation) else ()


def _number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(_NUMBER, value):
        return int(value) if value.strip().isdigit() else float(value)
    return value


def _ladder(name: str, low: float, high: float, whole: bool = True) -> list[Any]:
    """Whole numbers have three significant bits, and others three digits, as people would write them."""
    if whole:
        heads = (4,) if name in _DOUBLING else (4, 5, 6, 7)
        steps = {head << shift >> 2 for head in heads for shift in range(42)}
        return sorted({math.ceil(low), math.floor(high)} | {step for step in steps if low <= step <= high})
    shares = [level / _LEVELS for level in range(_LEVELS + 1)]
    values = (low * (high / low) ** share if 0 < 10 * low <= high else low + (high - low) * share for share in shares)
    return sorted({min(high, max(low, float(f"{value:.3g}"))) for value in values})


def _chunks(settings: Settings) -> bool:
    if settings.enable_chunked_prefill is not None:
        return settings.enable_chunked_prefill
    return settings.changed("chunking") or PolicySpecs.named_in(settings).chunk_by_default
