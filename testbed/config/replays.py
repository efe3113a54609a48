"""The settings that a stored run brings along when it is given as `--trace`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from testbed.config.files import read_mapping
from testbed.config.settings import definitions
from testbed.errors import InputError


def settings_of_replay(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run's settings that shaped its traffic but are not in its table of requests.

    The user's `given` settings go on top. The result is empty if the trace is not a stored run.
    The run's concurrency comes with its `Trace`, as a benchmark's does.
    """
    stored = _stored_config(given.get("trace"))
    names = ["seed", "prediction_error"]
    if not ({"lora_modules", "url", "launch"} & given.keys()):
        names += ["lora_modules", "max_loras"]
    defaults = {name: field.default for name, field, _ in definitions(command)}
    offered = [name for name in names if name in defaults]
    return {name: stored[name] for name in offered if stored.get(name) not in (None, defaults[name])}


def _stored_config(trace: Any) -> dict[str, Any]:
    """Returns the settings of the run that `trace` names, or nothing if it names none."""
    if not isinstance(trace, str | os.PathLike):
        return {}
    path = Path(os.path.expanduser(trace))  # noqa: PTH111
    folder = path.parent if path.name in ("run.json", "requests.parquet") else path
    # `Path.is_file` raises for a name that is too long or may not be looked at.
    if not os.path.isfile(folder / "run.json"):  # noqa: PTH113
        return {}
    try:
        config = read_mapping(folder / "run.json", "--trace").get("config")
    except InputError:
        # The trace's reader says what is wrong with the run.
        return {}
    return config if isinstance(config, dict) else {}
