"""Reads a model's `config.json`, with the rules that the simulator and the real engine must share."""

import json
from collections.abc import Mapping
from typing import Any

from testbed.models.families import FAMILIES, SPELLINGS

MAX_JSON_DEPTH = 100
MAX_LAYERS = (1 << 14) - 1
MAX_SIZE = (1 << 31) - 1

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
# Configs with these RoPE types state the length that has been scaled already.
_PRESCALED_ROPE_TYPES = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling", "proportional")


class ConfigError(ValueError):
    """A config is damaged, or asks for what is not supported. The caller adds which model it belongs to."""


def parse_json(text: str | bytes) -> Any:
    """Parses one of a checkpoint's JSON files. Raises `ValueError`, also for nesting that later code cannot walk."""
    too_deep = ConfigError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        content = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [content]
    for _ in range(MAX_JSON_DEPTH):
        in_objects = [item for value in level if isinstance(value, dict) for item in value.values()]
        in_lists = [item for value in level if isinstance(value, list) for item in value]
        level = in_objects + in_lists
    if level:
        raise too_deep
    return content


class ConfigReader:
    """Reads keys under any of their spellings, with the family's defaults. Raises `ConfigError` for a bad value."""

    def __init__(self, model_type: str, values: Mapping[str, Any]) -> None:
        self.model_type = model_type
        self.family = FAMILIES[model_type]
        self._values = {"num_key_value_heads": self.family.kv_heads, **self.family.defaults, **values}

    def get(self, key: str) -> Any:
        present = (self._values.get(spelling) for spelling in (key, *SPELLINGS.get(key, ())))
        return next((value for value in present if value is not None), None)

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not least <= value <= (MAX_LAYERS if "layers" in key else MAX_SIZE):
            raise ConfigError(f"{key} in its config is {value!r:.60}, where a size belongs")
        return value

    def count(self, key: str) -> int:
        return self.size(key, 0, least=0)


def max_length(config: ConfigReader) -> int | None:
    """Returns the longest `--max-model-len` that vLLM accepts, or None if the config states no length."""
    stated = [length for key in _LENGTH_KEYS if (length := config.count(key))]
    length = config.count("model_max_length") or min(stated, default=0)
    factor = _rope_length_factor(config)
    if not length:
        return None
    if not 1 <= length * factor <= MAX_SIZE:
        raise ConfigError(f"its RoPE factor of {factor} gives a length outside 1 to {MAX_SIZE:,}")
    return int(length * factor)


def _rope_length_factor(config: ConfigReader) -> float:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise ConfigError("rope_scaling or rope_parameters in its config must be an object")
    # Gemma 3 states the scaled length whatever its RoPE type.
    if config.model_type == "gemma3_text":
        return 1
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    factor = 1
    for parameters in by_layer_type or [rope]:
        if _rope_type(parameters) not in _PRESCALED_ROPE_TYPES and parameters.get("factor") is not None:
            factor = parameters["factor"]
    if type(factor) not in (int, float):
        raise ConfigError(f"the RoPE factor in its config is {factor!r:.60}, where a number belongs")
    return factor


def _rope_type(parameters: Mapping[str, Any]) -> Any:
    rope_type = parameters.get("rope_type") or parameters.get("type") or "default"
    if parameters.get("type") not in (None, rope_type, "su", "mrope"):
        raise ConfigError(f"its config gives both the rope_type {rope_type} and the type {parameters['type']}")
    return rope_type


def layer_windows(config: ConfigReader) -> tuple[int, ...]:
    """Returns each layer's sliding window, with 0 for full attention.

    As in vLLM, `sliding_window` applies to any architecture, and to all layers unless something says which.
    """
    layers = config.size("num_hidden_layers")
    layer_types = config.get("layer_types")
    if layer_types is not None:
        if not isinstance(layer_types, list) or len(layer_types) != layers:
            raise ConfigError(f"layer_types in its config must list its {layers} layers")
        for layer_type in layer_types:
            if layer_type not in ("full_attention", "sliding_attention"):
                raise ConfigError(f"layers of the type {layer_type!r:.60} are not supported")
    has_switch = "use_sliding_window" in config.family.defaults
    if not config.get("sliding_window") or (has_switch and not config.get("use_sliding_window")):
        return (0,) * layers
    window = config.size("sliding_window", least=2)
    if layer_types is not None:
        return tuple(window if layer_type == "sliding_attention" else 0 for layer_type in layer_types)
    return tuple(window if _slides_by_default(config, layer) else 0 for layer in range(layers))


def _slides_by_default(config: ConfigReader, layer: int) -> bool:
    """Says whether transformers gives this layer a window when the config has no `layer_types`."""
    if config.family.full_every:
        return (layer + 1) % config.size("sliding_window_pattern", config.family.full_every) != 0
    if config.model_type in ("qwen2", "qwen3"):
        return layer >= config.count("max_window_layers")
    if config.model_type == "qwen2_moe":
        return layer % 2 == 0 and layer < config.count("max_window_layers")
    if config.model_type == "smollm3":
        uses_rope = config.get("no_rope_layers")
        if isinstance(uses_rope, list) and layer < len(uses_rope):
            return not uses_rope[layer]
        return (layer + 1) % config.size("no_rope_layer_interval", 4) == 0
    return True
