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
FIRST_VALUES = {"slo": "p99_e2e<500ms"}
_SWITCH = {"on": "on", "off": "off"}


@cache
def options(name: str) -> dict[str, str] | None:
    """The values that a setting may have, with their labels. None if it is typed."""
    kind = Settings.model_fields[name].annotation
    literal = next((get_args(own) for own in (kind, *get_args(kind)) if get_origin(own) is Literal), None)
    if name == "model":
        return {own: own.partition("/")[2] for own in catalog()}
    if name == "gpu":
        return {key: gpu.name for key, gpu in GPUS.items()}
    names = BUILT_IN.get(name) or literal
    return {own: own for own in names if own != "summarization"} if names else _SWITCH if kind is bool else None


def default_of(name: str) -> str:
    """Empty if it depends on other settings."""
    default: Any = Settings.model_fields[name].default
    if isinstance(default, bool):
        return "on" if default else "off"
    return known_gpu(default, "--gpu").key if name == "gpu" else "" if default in (None, ()) else str(default)


def checked(asked: Mapping[str, object]) -> dict[str, str]:
    """The form's values that differ from the defaults. Raises `InputError`."""
    values = {
        name: text for name in NAMES if (text := str(asked.get(name) or "").strip()) not in ("", default_of(name))
    }
    for name, value in values.items():
        if (allowed := options(name)) and value not in allowed:
            raise InputError(f"{flag_name(name)} {value[:80]} is not offered here. {choices_hint(value, allowed)}")
    parse_slos(parse_settings("sim", values).slo)
    return values


def arguments(values: Mapping[str, str]) -> list[str]:
    words = []
    for name, value in values.items():
        is_switch = Settings.model_fields[name].annotation is bool
        words += [flag_name(name if value == "on" else f"no_{name}")] if is_switch else [flag_name(name), value]
    return words
