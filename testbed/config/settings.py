"""All the settings. The flags, the YAML keys and the Python arguments come from their one definition."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from testbed.config.fields import MEASURED, Flag
from testbed.config.groups.cluster import ClusterSettings
from testbed.config.groups.deployment import DeploymentSettings
from testbed.config.groups.engine import PRESETS, EngineSettings
from testbed.config.groups.load import LoadSettings
from testbed.config.groups.server import ServerSettings
from testbed.config.groups.study import StudySettings
from testbed.errors import InputError, choices_hint


# Pydantic lists the fields of the last base first.
class Settings(StudySettings, LoadSettings, ServerSettings, ClusterSettings, EngineSettings, DeploymentSettings):
    """What the user asked for."""

    def replace(self, **changes: Any) -> "Settings":
        """A copy with values that the caller knows to be valid."""
        return self.model_copy(update=changes)

    def changed(self, name: str) -> bool:
        return bool(getattr(self, name) != Settings.model_fields[name].default)

    @property
    def is_one_replica(self) -> bool:
        return self.replicas == 1 and not (self.pool or self.prefill_replicas) and self.autoscale == "none"

    def overridden(
        self, overrides: Mapping[str, Any], allowed: Collection[str], flag: str, allow_idle: bool = False
    ) -> "Settings":
        """A copy for one pool or tenant, whose `flag` gave `overrides`. Raises `InputError`."""
        overrides = canonical(overrides)
        try:
            for name in overrides:
                if name not in allowed:
                    raise InputError(f"it does not take {name}. {choices_hint(name, allowed)}")
            own = _validated(overrides)
            settings = self.replace(**{name: getattr(own, name) for name in overrides})
            _refuse_idle(settings, () if allow_idle else overrides)
        except InputError as error:
            raise InputError(f"{flag}: {error}") from None
        return settings

    def as_config(self, command: str) -> dict[str, Any]:
        """The settings of a command as JSON values, which `parse_settings` reads back."""
        config = {name: json_value(getattr(self, name)) for name, _, _ in definitions(command) if FLAGS[name].stored}
        if len(config.get("request_rate", "..")) < 2:
            config["request_rate"] = next(iter(config["request_rate"]), None)
        return config


def _flag_of(field: FieldInfo) -> Flag:
    return next(item for item in field.metadata if isinstance(item, Flag))


FLAGS = {name: _flag_of(field) for name, field in Settings.model_fields.items()}


def settings_where(has_property: Callable[[Flag], bool]) -> tuple[str, ...]:
    """Returns the names of the settings whose `Flag` has a property, in the order of their definitions."""
    return tuple(name for name, flag in FLAGS.items() if has_property(flag))


# The headings under which the settings of an engine stand.
ENGINE_GROUPS = ("Deployment", "Engine", "Policy")
CONTENT_SETTINGS = settings_where(lambda flag: flag.is_content)
LAYOUT_SETTINGS = settings_where(lambda flag: flag.is_layout)
REPEATABLE_SETTINGS = settings_where(lambda flag: flag.repeatable)


def refuse_changed(settings: Settings, names: Iterable[str], job: str) -> None:
    for name in filter(settings.changed, names):
        raise InputError(f"{flag_name(name)} does not apply to {job}. Leave it out.")


def json_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    if isinstance(value, type):
        return f"{value.__module__}:{value.__qualname__}"
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else str(value)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def definitions(command: str | None = None) -> Iterator[tuple[str, FieldInfo, Flag]]:
    """The settings that a command takes, or all of them."""
    for name, field in Settings.model_fields.items():
        flag = FLAGS[name]
        if command is None or command in flag.commands:
            yield name, field, flag


def canonical(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Turns each key, which may be a flag or an alias with or without its dashes, into a setting's name."""
    aliases = {alias.lstrip("-").replace("-", "_"): name for name, _, flag in definitions() for alias in flag.aliases}
    named: dict[str, Any] = {}
    for key, value in values.items():
        name = str(key).strip().lstrip("-").replace("-", "_")
        name = aliases.get(name, name)
        if name in named:
            raise InputError(f"{flag_name(name)} is given twice. Keep one.")
        named[name] = value
    return named


def parse_settings(command: str, values: Mapping[str, Any], allow_idle: bool = False) -> Settings:
    """Returns the settings for `values`, whose keys may be flags or aliases. Raises as `validate_settings` does."""
    return validate_settings(command, canonical(values), allow_idle)


def validate_settings(command: str, values: Mapping[str, Any], allow_idle: bool = False) -> Settings:
    """Returns the settings for `values`, whose keys are canonical names.

    Raises `InputError` for a setting that is unknown, out of range, not one of this command's, or idle.
    """
    offered = [name for name, _, _ in definitions(command)]
    for name in values:
        if name not in Settings.model_fields:
            raise InputError(f"There is no setting called {name!r}. {choices_hint(name, offered)}")
        # Every command can honour a parallel size of 1.
        if name not in offered and not (FLAGS[name].is_parallel_size and str(values[name]) == "1"):
            user = "testbed.LLM" if command == "llm" else f"`testbed {command}`"
            raise InputError(f"{flag_name(name)} does not apply to {user}. Leave it out, of any --config file too.")
    if command in MEASURED and "model" not in values and not values.get("url"):
        raise InputError("--model is needed: a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder.")
    settings = _validated(values)
    settings = settings.replace(**_from_preset(settings, command, values.keys()))
    if not allow_idle:
        _refuse_idle(settings, [name for name in values if command != "serve" or not FLAGS[name].standalone_in_serve])
    return settings


def _from_preset(settings: Settings, command: str, given: Collection[str]) -> dict[str, str]:
    """The policies that the preset fills in. Raises `InputError` if it is left with none."""
    # A plan chooses the number of replicas, and a server's can grow.
    routes = command in ("plan", "serve") or not settings.is_one_replica
    acts = {"router": routes, "eviction": settings.enable_prefix_caching}
    kinds = {kind: name for kind, name in PRESETS.get(settings.preset, {}).items() if acts.get(kind, True)}
    if kinds and all(kind in given and getattr(settings, kind) != kinds[kind] for kind in kinds):
        others = " and ".join(map(flag_name, kinds))
        raise InputError(f"--preset {settings.preset} does nothing beside {others}. Leave it out, or one of those.")
    return {kind: name for kind, name in kinds.items() if kind not in given}


def idle_settings(settings: Settings) -> dict[str, Flag]:
    """Those that were changed but do nothing, for want of another."""

    def holds(need: str) -> bool:
        name, _, value = need.partition("=")
        of_a_pool = [settings.prefill_config or {}, settings.decode_config or {}, *settings.pool]
        if any(name in own and value in ("", own[name]) for own in of_a_pool):
            return True
        return bool(getattr(settings, name) == value) if value else settings.changed(name)

    return {
        name: flag
        for name, _, flag in definitions()
        if flag.needs and settings.changed(name) and not any(map(holds, flag.needs))
    }


def _refuse_idle(settings: Settings, names: Iterable[str]) -> None:
    idle = idle_settings(settings)
    for name in names:
        if name in idle:
            needs = " or ".join(flag_name(need).replace("=", " ") for need in idle[name].needs)
            raise InputError(f"{flag_name(name)} does nothing without {needs}. Add that, or leave it out.")


def _validated(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        name, reason = str(fault["loc"][0]), fault["msg"].removeprefix("Value error, ")
        reason = reason.replace("Input should", "it should")
        given = " ".join(map(str, values[name])) if isinstance(values[name], tuple) else str(values[name])
        shown = "" if FLAGS[name].may_hold_secret else f" {given[:80]}"
        raise InputError(f"{flag_name(name)}{shown}: {reason}.") from None
