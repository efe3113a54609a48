"""Advice in the forms that people use: settings for `--config`, and the commands that run them."""

import shlex
from typing import Any

from testbed.config.launch import filled, without_keys
from testbed.config.settings import Settings
from testbed.studies.runs import with_absolute_paths

# Of a study, and not of what it found.
_OF_THE_STUDY = ("request_rate", "num_prompts", "seed", "trim", "ray_address")


def advised_config(settings: Settings, command: str, always: tuple[str, ...] = ()) -> dict[str, Any]:
    """What differs from the defaults, and the model and `always` in any case. A trace keeps its length."""
    defaults, config = Settings().as_config(command), with_absolute_paths(settings).as_config(command)
    left_out = [name for name in _OF_THE_STUDY if not (name == "num_prompts" and settings.trace)]
    left_out += ["model"] * bool(settings.launch and "model" not in settings.model_fields_set)
    return {
        name: value
        for name, value in config.items()
        if name not in left_out and (value != defaults[name] or (name in ("model", *always) and value is not None))
    }


def own_command(summary: dict[str, Any], config_file: str) -> str:
    """The line that runs a study's advice on the back end that confirmed it."""
    return shlex.join(["testbed", "sim" if summary.get("backend", "sim") == "sim" else "real", "--config", config_file])


def launch_command(settings: Settings) -> str:
    return without_keys(shlex.join(filled(settings, settings.port)), settings)
