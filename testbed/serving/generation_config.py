"""A model's default sampling settings, from its generation_config.json, read as vLLM reads them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testbed.config.files import read_mapping
from testbed.config.settings import Settings
from testbed.errors import InputError, choices_hint
from testbed.serving.params import SamplingParams

GENERATION_CONFIG = "generation_config.json"
# The keys that vLLM takes from the file. `do_sample` is not among them.
_SAMPLING_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
    "max_new_tokens",
)


@dataclass(frozen=True)
class SamplingDefaults:
    """The sampling settings that a server gives to requests that leave them out."""

    # Arguments of `SamplingParams`, for requests that leave them out.
    values: dict[str, Any] = field(default_factory=dict)
    # A `max_new_tokens` that the operator gave caps every request. The model's own is only a default.
    max_tokens_cap: int | None = None

    @classmethod
    def load(cls, settings: Settings, model_folder: Path | None) -> "SamplingDefaults":
        """Reads the defaults from `--generation-config` and `--override-generation-config`. Raises `InputError`."""
        overrides = settings.override_generation_config or {}
        for key in overrides:
            if key not in _SAMPLING_KEYS:
                raise InputError(f"--override-generation-config cannot set {key}. {choices_hint(key, _SAMPLING_KEYS)}")
        from_operator = _sampling_arguments(overrides, "--override-generation-config")
        from_model = {}
        if settings.generation_config not in ("auto", "vllm"):
            from_operator = _read(Path(settings.generation_config).expanduser()) | from_operator
        elif settings.generation_config == "auto" and model_folder and (model_folder / GENERATION_CONFIG).exists():
            from_model = _read(model_folder)
        return cls(from_model | from_operator, from_operator.get("max_tokens"))

    def fill(self, request: dict[str, Any], api_max_tokens: int | None) -> dict[str, Any]:
        """Returns a request's sampling fields with the defaults. `api_max_tokens` is the route's default."""
        max_tokens = request.get("max_tokens", api_max_tokens)
        if request.get("max_tokens") is None:
            max_tokens = _smallest(max_tokens, self.values.get("max_tokens"))
        # Any other type is for `SamplingParams` to refuse.
        elif type(max_tokens) is int:
            max_tokens = _smallest(max_tokens, self.max_tokens_cap)
        return self.values | request | {"max_tokens": max_tokens}


def _smallest(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _read(folder: Path) -> dict[str, Any]:
    path = folder / GENERATION_CONFIG
    return _sampling_arguments(read_mapping(path, "--generation-config"), str(path))


def _sampling_arguments(config: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns a config's sampling keys as checked arguments of `SamplingParams`. `source` is for the error."""
    arguments = {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}
    if "max_new_tokens" in arguments:
        arguments["max_tokens"] = arguments.pop("max_new_tokens")
    try:
        SamplingParams(**arguments)
    except InputError as error:
        problem = str(error).replace("max_tokens", "max_new_tokens")
        raise InputError(f"{source}: {problem} Correct it, or use only --generation-config vllm.") from None
    return arguments
