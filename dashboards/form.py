"""The settings that a browser may change. None of them is read as a path, and no value makes a grid."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, get_args, get_origin

from testbed.config.settings import Settings, flag_name, parse_settings
from testbed.config.slo import parse_slos
from testbed.cost.gpus import GPUS, known_gpu
from testbed.errors import InputError, choices_hint
from testbed.models.catalog import catalog
from testbed.policy.plugins.built_in import BUILT_IN

GROUPS = {
    "Deployment": ("model", "gpu", "tensor_parallel_size", "pipeline_parallel_size", "replicas", "quantization"),
    "Load": (
        "request_rate",
        "slo",
        "workload",
        "input_len",
        "output_len",
        "shared_prefix_len",
        "burstiness",
        "num_prompts",
    ),
    "Engine": (
        "max_num_batched_tokens",
        "max_num_seqs",
        "long_prefill_token_threshold",
        "gpu_memory_utilization",
        "kv_cache_dtype",
        "enable_prefix_caching",
    ),
    "Policy": tuple(BUILT_IN),
}
NAMES = tuple(name for names in GROUPS.values() for name in names)
INITIAL_VALUES = {"slo": "p99_e2e<500ms"}
_SWITCH = {"on": "on", "off": "off"}


@cache
def options(name: str) -> dict[str, str] | None:
    """Returns the values that a setting may have, with their labels, or None if it is typed in."""
    if name == "model":
        return {model: model.partition("/")[2] for model in catalog()}
    if name == "gpu":
        return {key: gpu.name for key, gpu in GPUS.items()}
    names = BUILT_IN.get(name) or _literal_values(name)
    if names:
        # "summarization" is only a second spelling of a preset.
        return {value: value for value in names if value != "summarization"}
    if _is_switch(name):
        return _SWITCH
    return None


def default_of(name: str) -> str:
    """Returns a setting's default as the form shows it. It is empty if it depends on other settings."""
    default: Any = Settings.model_fields[name].default
    if isinstance(default, bool):
        return "on" if default else "off"
    if name == "gpu":
        return known_gpu(default, "--gpu").key
    if default in (None, ()):
        return ""
    return str(default)


def validate(submitted: Mapping[str, object]) -> dict[str, str]:
    """Returns the form's values that differ from the defaults. Raises `InputError` if any is not allowed."""
    values = {}
    for name in NAMES:
        value = str(submitted.get(name) or "").strip()
        if value in ("", default_of(name)):
            continue
        allowed = options(name)
        if allowed and value not in allowed:
            raise InputError(f"{flag_name(name)} {value[:80]} is not offered here. {choices_hint(value, allowed)}")
        values[name] = value
    parse_slos(parse_settings("sim", values).slo)
    return values


def arguments(values: Mapping[str, str]) -> list[str]:
    """Turns the form's values into arguments of `testbed sim`."""
    words = []
    for name, value in values.items():
        if not _is_switch(name):
            words += [flag_name(name), value]
        elif value == "on":
            words.append(flag_name(name))
        else:
            words.append(flag_name(f"no_{name}"))
    return words


def _is_switch(name: str) -> bool:
    return Settings.model_fields[name].annotation is bool


def _literal_values(name: str) -> tuple[str, ...]:
    """Returns the values of a setting whose type is a `Literal`, or an optional one."""
    annotation = Settings.model_fields[name].annotation
    for candidate in (annotation, *get_args(annotation)):
        if get_origin(candidate) is Literal:
            return get_args(candidate)
    return ()
