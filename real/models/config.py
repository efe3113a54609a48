"""Read a checkpoint's sizes, and refuse by name what the engine cannot compute."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

from testbed.errors import InputError
from testbed.models.catalog import quantization_config, with_quantization_file
from testbed.models.config_reader import ConfigReader, layer_windows, max_length, parse_json
from testbed.real.models.rope import ROPE_TYPES, inverse_frequencies
from testbed.real.models.scheme import Scheme, UnsupportedSchemeError, parse_scheme

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# Keys with which vLLM or transformers would compute something else.
_UNSUPPORTED_KEYS = ("llama_4_scaling", "dual_chunk_attention_config", "attention_chunk_size", "per_layer_config")


class CheckpointError(InputError):
    """A checkpoint cannot be used. The loader puts the `--model` that was given before the message."""


@dataclass(frozen=True)
class Experts:
    """Each is as wide as `intermediate_size`."""

    count: int
    per_token: int
    normalizes: bool
    # In a checkpoint: the name of their module, and those of an expert's gate, up and down projections.
    module: str
    projections: tuple[str, str, str]
    held: range


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    """The length limit, with any RoPE scaling."""
    rms_norm_eps: float
    rope_frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's dimensions."""
    windows: tuple[int, ...]
    """Each layer's, or 0."""
    head_norms: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tie_word_embeddings: bool
    eos_token_ids: tuple[int, ...]
    checkpoint_dtype: torch.dtype | None
    scheme: Scheme | None = None
    """How the checkpoint is quantised, if it is."""
    experts: Experts | None = None
    # A stage of a pipeline has only some of the model.
    first_layer: int = 0
    has_embedding: bool = True
    has_head: bool = True


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files. Raises CheckpointError."""
    try:
        content = parse_json(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path.name} ({error.strerror}).") from error
    except ValueError as error:
        raise CheckpointError(f"{path.name} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path.name} does not hold a JSON object. Download it again.")
    return content


def read_config(folder: Path) -> ModelConfig:
    """The sizes in `folder`'s config.json. Raises CheckpointError."""
    raw = with_quantization_file(
        read_json(folder / "config.json"), lambda name: read_json(folder / name) if (folder / name).exists() else None
    )
    return parse_config(raw, read_generation_config(folder))


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Returns the contents of `folder`'s generation_config.json, if it has one. Raises CheckpointError."""
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}


def parse_config(raw: dict[str, Any], generation: dict[str, Any]) -> ModelConfig:
    """From the contents of config.json and generation_config.json. Raises CheckpointError."""
    try:
        family = _family(raw)
        _refuse_unsupported(raw)
        scheme = parse_scheme(quantization_config(raw))
        # transformers fills in the defaults, and knows the older spellings of the keys.
        hf = CONFIG_MAPPING[family].from_dict(raw | {"model_type": family})
        sizes = _sizes(hf, family, generation)
        defaults = {"num_hidden_layers": sizes.num_layers, "max_position_embeddings": sizes.max_position_embeddings}
        reader = ConfigReader(family, raw | defaults)
        length = max_length(reader) or sizes.max_position_embeddings
        return replace(sizes, scheme=scheme, windows=layer_windows(reader), max_position_embeddings=length)
    except CheckpointError:
        raise
    except UnsupportedSchemeError as error:
        raise CheckpointError(str(error)) from error
    except (StrictDataclassError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"config.json is not a valid configuration: {reason}") from error


def _family(raw: dict[str, Any]) -> str:
    model_type: Any = raw.get("model_type")
    named = raw.get("architectures") or [ARCHITECTURES.get(model_type, model_type)]
    for family, architecture in ARCHITECTURES.items():
        if architecture in named:
            return family
    raise CheckpointError(
        f"the architecture {named[0] or '(not stated)'} is not supported. "
        f"The real engine runs {', '.join(ARCHITECTURES.values())}."
    )


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    if (activation := raw.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise CheckpointError(f"the activation {activation} is not supported, only silu.")
    for key in filter(raw.get, _UNSUPPORTED_KEYS):
        raise CheckpointError(f"{key} is not supported.")
    if raw.get("is_causal") is False:
        raise CheckpointError("bidirectional attention (is_causal) is not supported.")
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in ROPE_TYPES:
        raise CheckpointError(f"the RoPE type {rope_type} is not supported, only {', '.join(ROPE_TYPES)}.")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise CheckpointError("a partial_rotary_factor other than 1 is not supported.")


def _sizes(hf: Any, family: str, generation: dict[str, Any]) -> ModelConfig:
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    biased = family in ("llama", "qwen3", "qwen3_moe") and hf.attention_bias
    config = ModelConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.moe_intermediate_size if family == "qwen3_moe" else hf.intermediate_size,
        num_layers=hf.num_hidden_layers,
        num_heads=hf.num_attention_heads,
        num_kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        max_position_embeddings=hf.max_position_embeddings,
        rms_norm_eps=hf.rms_norm_eps,
        rope_frequencies=tuple(inverse_frequencies(max(head_dim, 0), hf.rope_parameters).tolist()),
        windows=(),
        head_norms=family in ("qwen3", "qwen3_moe"),
        qkv_bias=biased or family == "qwen2",
        out_bias=biased,
        mlp_bias=family == "llama" and hf.mlp_bias,
        tie_word_embeddings=hf.tie_word_embeddings,
        eos_token_ids=tuple(sorted(_id_set(hf.eos_token_id) | _id_set(generation.get("eos_token_id")))),
        checkpoint_dtype=hf.dtype,
        experts=_experts(hf, family),
    )
    for name, size in vars(config).items():
        if type(size) is int and size < 1 and name != "first_layer":
            raise ValueError(f"{name} is {size}.")
    if config.num_heads % config.num_kv_heads or config.head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    return config


def _experts(hf: Any, family: str) -> Experts | None:
    if family == "mixtral":
        count, normalizes, module, projections = hf.num_local_experts, True, "block_sparse_moe", ("w1", "w3", "w2")
    elif family == "qwen3_moe":
        if hf.mlp_only_layers or hf.decoder_sparse_step != 1:
            raise CheckpointError("dense layers among those with experts are not supported (mlp_only_layers).")
        count, normalizes, module = hf.num_experts, hf.norm_topk_prob, "mlp"
        projections = "gate_proj", "up_proj", "down_proj"
    else:
        return None
    if not 0 < hf.num_experts_per_tok <= count:
        raise ValueError(f"num_experts_per_tok is {hf.num_experts_per_tok}, of {count} experts.")
    return Experts(count, hf.num_experts_per_tok, normalizes, module, projections, range(count))


def _id_set(ids: int | list[int] | None) -> set[int]:
    return {ids} if isinstance(ids, int) else set(ids or ())
