"""Lays flags over `--config`, which is a file of settings or a stored run to repeat."""

from dataclasses import asdict
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from testbed.config.engines.defaults import TESTBED_DEFAULTS
from testbed.config.fields import SEARCHES, SIMULATED
from testbed.config.files import read_mapping, trace_digest
from testbed.config.groups.engine import PRESETS
from testbed.config.groups.server import ServerSettings
from testbed.config.replays import settings_of_replay
from testbed.config.settings import CONTENT_SETTINGS, Settings, canonical
from testbed.errors import InputError

# What a stored run's settings give up when another is named beside them.
_REPLACES = {
    "trace": (*CONTENT_SETTINGS, "workload", "num_prompts", "trace_part"),
    "workload": (*CONTENT_SETTINGS, "trace", "trace_part"),
    "duration": ("num_prompts",),
    "num_prompts": ("duration",),
}


def load_values(command: str, config: str | Path | None, overrides: dict[str, Any]) -> dict[str, Any]:
    """The values in the file `config`, if there is one, with `overrides` on top."""
    values: dict[str, Any] = {}
    overrides = canonical(overrides)
    is_run = False
    if config is not None:
        path = Path(config).expanduser()
        content = read_mapping(path / "run.json" if path.is_dir() else path, "--config")
        is_run = "format_version" in content and isinstance(content.get("config"), dict)
        values = _chosen_in(content, overrides) if is_run else canonical(content)
        values = _yielding_to_preset(values, overrides.get("preset"))
        # A search chooses its own runs, whatever those were that the file came from.
        finds_capacity = overrides.get("find_capacity") is True
        unwanted = ["request_rate"] * finds_capacity
        if is_run and (finds_capacity or command in SEARCHES):
            unwanted += ["trim"] + ["num_prompts"] * ("trace" not in values)
        if is_run and command in SIMULATED:
            unwanted += [*ServerSettings.model_fields, "num_warmups"]
        if is_run and command != "sim" and "engine_version" not in content["config"]:
            # Such a run may hold the real engine's defaults, which nobody chose. Advice must not pin them.
            unwanted += [name for name, default in asdict(TESTBED_DEFAULTS).items() if values.get(name) == default]
        values = {name: value for name, value in values.items() if name not in unwanted}
        if is_run and not overrides.get("url"):
            values = _block_size_on_other_back_end(command, content) | values
    values |= overrides
    # A stored run's own settings already hold what it took from its trace.
    if is_run and "trace" not in overrides:
        return values
    return settings_of_replay(command, values) | values


def _block_size_on_other_back_end(command: str, run: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's block size if it is repeated on the other back end, whose default differs."""
    engine = run.get("engine")
    if {command, str(run.get("backend"))} == {"sim", "real"} and isinstance(engine, dict) and "block_size" in engine:
        return {"block_size": engine["block_size"]}
    return {}


def _yielding_to_preset(values: dict[str, Any], preset: Any) -> dict[str, Any]:
    """A file's settings, less the policies that a `--preset` flag replaces and their parameters."""
    replaced = {kind for kind, name in PRESETS.get(str(preset), {}).items() if values.get(kind, name) != name}
    kept = {name: value for name, value in values.items() if name not in replaced}
    if replaced and isinstance(given := kept.get("policy_param"), dict):
        kept["policy_param"] = {key: own for key, own in given.items() if str(key).partition(".")[0] not in replaced}
    return kept


def _chosen_in(run: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A stored run's settings, less the defaults, so that another command or load can take them over."""
    defaults = Settings().as_config("sim") | Settings().as_config("real") | {"model": None}
    values = {name: value for name, value in canonical(run["config"]).items() if value != defaults.get(name)}
    for name in overrides:
        values = {key: value for key, value in values.items() if key != name and key not in _REPLACES.get(name, ())}
    if "trace" in values and trace_digest(Path(str(values["trace"]))) not in (None, run.get("trace_sha256")):
        raise InputError(
            f"--config: {values['trace']} has changed since that run. To use it as it is now, name it with --trace."
        )
    pools = run["pools"] if isinstance(run.get("pools"), list) else []
    for owner in (run, *pools):
        policies = owner.get("policies") if isinstance(owner, dict) else None
        for kind, policy in policies.items() if isinstance(policies, dict) else ():
            if isinstance(policy, dict):
                _check_source(kind, policy, values)
    return values


def _check_source(kind: str, policy: dict[str, Any], values: dict[str, Any]) -> None:
    """`values` name the policy's file in full, wherever they still use it."""
    pools = values["pool"] if isinstance(values.get("pool"), list) else []
    for own in (values, values.get("prefill_config"), values.get("decode_config"), *pools):
        named = str(own.get(kind, "")) if isinstance(own, dict) else ""
        file = Path(named.rpartition(":")[0])
        if file.suffix != ".py" or Path(named).name != Path(str(policy.get("name"))).name:
            continue
        if not (file.is_file() and decode_source(file.read_bytes()) == policy.get("source")):
            raise InputError(
                f"--config: {file} has changed or gone since that run, whose run.json holds its source. "
                "To use it as it is now, name it again with a flag."
            )
