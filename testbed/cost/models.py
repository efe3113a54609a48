"""A model's sizes, read from its `config.json`."""

from dataclasses import dataclass
from typing import Any

from testbed.cost.catalog import find_config
from testbed.errors import InputError

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_DENSE_TYPES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Model:
    """A dense decoder with a gated MLP and full attention."""

    name: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied_embeddings: bool
    max_len: int | None


def find_model(name: str) -> Model:
    """Raises `InputError` for an architecture that cannot be priced."""
    config = find_config(name)

    def size(key: str, default: int | None = None) -> int:
        value: Any = default if config.get(key) is None else config[key]
        if type(value) is not int or not 0 < value < 1 << 32:
            raise InputError(f"--model {name}: {key} in its config must be a positive whole number, not {value!r}.")
        return value

    if (kind := config.get("model_type")) not in _DENSE_TYPES:
        raise InputError(f"--model {name}: cannot price model_type {kind!r}, only {', '.join(_DENSE_TYPES)}.")
    if config.get("quantization_config"):
        raise InputError(f"--model {name}: cannot price a quantised checkpoint.")
    if config.get("sliding_window") and config.get("use_sliding_window", kind == "mistral"):
        raise InputError(f"--model {name}: cannot price sliding-window attention.")
    heads = size("num_attention_heads")
    return Model(
        name=name,
        layers=size("num_hidden_layers"),
        hidden=size("hidden_size"),
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", size("hidden_size") // heads),
        vocab=size("vocab_size"),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        max_len=size("max_position_embeddings") if config.get("max_position_embeddings") else None,
    )
