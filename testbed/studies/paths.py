"""Makes the paths in settings absolute, so that stored settings work from any folder."""

from pathlib import Path
from typing import Any

from testbed.config.settings import Settings, settings_where
from testbed.policy.plugins.built_in import KINDS
from testbed.policy.plugins.loading import file_of

_PATH_SETTINGS = settings_where(lambda flag: flag.is_path)


def with_absolute_paths(settings: Settings) -> Settings:
    """Returns the settings with every file's path absolute, also in policies and in the settings of pools."""
    changes = _absolute({name: getattr(settings, name) for name in (*_PATH_SETTINGS, *KINDS)})
    for name in ("prefill_config", "decode_config"):
        if overrides := getattr(settings, name):
            changes[name] = _absolute(overrides)
    return settings.replace(**changes, pool=tuple(map(_absolute, settings.pool)))


def _absolute(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _absolute_value(name, value) for name, value in values.items()}


def _absolute_value(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if name in _PATH_SETTINGS and _is_path(name, value):
        return str(Path(value).resolve())
    if name in KINDS and (file := file_of(value)):
        _, _, class_name = value.rpartition(":")
        return f"{file}:{class_name}"
    return value


def _is_path(name: str, value: str) -> bool:
    if name == "gpu":
        # A folder that happens to have a GPU's name does not describe it.
        return Path(value).is_file()
    return Path(value).exists()
