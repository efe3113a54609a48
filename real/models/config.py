"""What the real engine needs to know of a checkpoint. It refuses by name what the engine cannot compute.

Sizes and windows come from `ModelSpec`, as the simulator's do. transformers supplies what only computing needs:
biases, the norms' epsilon and the end-of-sequence tokens. Each kind in `attention/` reads its own options.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING

from testbed.errors import InputError
from testbed.models.catalog import quantization_config, with_quantization_file
from testbed.models.config_reader import parse_json
from testbed.models.mixers.base import Mixer
from testbed.models.mlps import DenseMlpSpec, MoeSpec
from testbed.models.spec import ModelSpec
from testbed.real.models.attention.base import AttentionImpl, UnsupportedAttentionError
from testbed.real.models.attention.registry import create_attention
from testbed.real.models.experts_config import ExpertsConfig, UnsupportedExpertsError, read_experts
from testbed.real.models.quantization_config import (
    QuantizationConfig,
    UnsupportedQuantizationError,
    parse_quantization_config,
)

ARCHITECTURES = {
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "bloom": "BloomForCausalLM",
}
# Keys with which vLLM or transformers would compute something else.
_UNSUPPORTED_KEYS = (
    "llama_4_scaling",
    "dual_chunk_attention_config",
    "attention_chunk_size",
    "per_layer_config",
    "add_cross_attention",
    "scale_attn_by_inverse_layer_idx",
    "apply_residual_connection_post_layernorm",
)
# These have LayerNorm, biases throughout, and an MLP with GELU and no gate.
_LAYER_NORM_FAMILIES = ("gpt2", "bloom")
# Names of GELU's approximation by tanh.
_GELU_NAMES = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
# BLOOM was trained on so many tokens. vLLM takes the same limit where the config states none.
_BLOOM_LENGTH = 2048
# Sizes that a checkpoint may leave to the defaults of transformers.
_DEFAULTED_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_DEFAULTED_MOE_KEYS = {
    "deepseek_v2": ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
    "deepseek_v3": ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
    "mixtral": ("num_local_experts", "num_experts_per_tok"),
    "qwen3_moe": ("num_experts", "num_experts_per_tok", "moe_intermediate_size"),
}


class CheckpointError(InputError):
    """A checkpoint cannot be used. The loader puts the `--model` that was given before the message."""


class MlpGroup(NamedTuple):
    """Layers whose MLPs are alike, and whose weights are stacked."""

    layers: list[int]
    intermediate_size: int
    experts: ExpertsConfig | None


@dataclass(frozen=True)
class ModelConfig:
    """The sizes and options of a model, or of one worker's shard of it."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    # The length limit, with any RoPE scaling.
    max_position_embeddings: int
    # LayerNorm's epsilon too.
    rms_norm_eps: float
    # Each layer's attention.
    attention: tuple[AttentionImpl, ...]
    # Each layer's sliding window, or 0.
    windows: tuple[int, ...]
    mlp_bias: bool
    tie_word_embeddings: bool
    eos_token_ids: tuple[int, ...]
    checkpoint_dtype: torch.dtype | None
    # How the checkpoint is quantised, if it is.
    quant_config: QuantizationConfig | None = None
    experts: ExpertsConfig | None = None
    # Its key in `ARCHITECTURES`.
    family: str = "llama"
    # The rows of its table of learned positions, if it has one.
    learned_positions: int = 0
    # Whether LongRoPE's original length is what sets the length limit.
    has_longrope: bool = False
    # In a model with experts, the layers that have none, by their indices in the whole model, and their MLPs' width.
    dense_layers: tuple[int, ...] = ()
    dense_size: int = 0
    # A stage of a pipeline has only some of the model.
    first_layer: int = 0
    has_embedding: bool = True
    has_head: bool = True

    @property
    def layer_norm(self) -> bool:
        """Whether its layers are GPT-2's: with LayerNorm, and an MLP with GELU and no gate."""
        return self.family in _LAYER_NORM_FAMILIES

    @property
    def attention_groups(self) -> dict[AttentionImpl, list[int]]:
        """The indices of the layers that have each attention."""
        groups: dict[AttentionImpl, list[int]] = {}
        for index, attention in enumerate(self.attention):
            groups.setdefault(attention, []).append(index)
        return groups

    @property
    def mlp_groups(self) -> list[MlpGroup]:
        """The one or two groups of its layers. Any with experts come first."""
        layers = range(self.num_layers)
        dense = [index for index in layers if self.first_layer + index in self.dense_layers]
        others = [index for index in layers if index not in dense]
        groups = [MlpGroup(others, self.intermediate_size, self.experts), MlpGroup(dense, self.dense_size, None)]
        return [group for group in groups if group.layers]


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in one of a checkpoint's JSON files. Raises CheckpointError."""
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
    """Parses the config files in `folder`. Raises CheckpointError."""
    raw = with_quantization_file(read_json(folder / "config.json"), lambda name: _read_optional_json(folder / name))
    return parse_config(raw, read_generation_config(folder))


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Returns the contents of `folder`'s generation_config.json, if it has one. Raises CheckpointError."""
    return _read_optional_json(folder / "generation_config.json")


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def parse_config(raw: dict[str, Any], generation: dict[str, Any]) -> ModelConfig:
    """Parses the contents of config.json and generation_config.json. Raises CheckpointError."""
    try:
        family = _family(raw)
        _refuse_unsupported(raw)
        quant_config = parse_quantization_config(quantization_config(raw))
        hf_config = CONFIG_MAPPING[family].from_dict(raw | {"model_type": family})
        spec = _read_spec(raw, family, hf_config)
        _refuse_unsupported_layers(spec)
        mixers = dict.fromkeys(layer.mixer for layer in spec.layers)
        attention = {mixer: create_attention(mixer, raw, hf_config) for mixer in mixers}
        _refuse_unsupported_mlps(spec)
        return _model_config(spec, attention, hf_config, quant_config, generation)
    except CheckpointError:
        raise
    except (UnsupportedAttentionError, UnsupportedExpertsError, UnsupportedQuantizationError) as error:
        raise CheckpointError(str(error)) from error
    except (StrictDataclassError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"config.json is not a valid configuration: {reason}") from error


def _family(raw: dict[str, Any]) -> str:
    """Returns the key in `ARCHITECTURES`. As in vLLM, the config's `architectures` count before its `model_type`."""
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
    activation = raw.get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise CheckpointError(f"the activation {activation} is not supported, only silu.")
    gelu = raw.get("activation_function", "gelu_new")
    if gelu not in _GELU_NAMES:
        raise CheckpointError(f"the activation_function {gelu} is not supported, only {', '.join(_GELU_NAMES)}.")
    if not raw.get("scale_attn_weights", True):
        raise CheckpointError("unscaled attention (scale_attn_weights) is not supported.")
    for key in _UNSUPPORTED_KEYS:
        if raw.get(key):
            raise CheckpointError(f"{key} is not supported.")
    if raw.get("is_causal") is False:
        raise CheckpointError("bidirectional attention (is_causal) is not supported.")


def _read_spec(raw: dict[str, Any], family: str, hf_config: Any) -> ModelSpec:
    keys = (*_DEFAULTED_KEYS, *_DEFAULTED_MOE_KEYS.get(family, ()))
    defaults = {key: getattr(hf_config, key) for key in keys if hasattr(hf_config, key)}
    if family == "bloom" and not raw.get("seq_length"):
        defaults["max_position_embeddings"] = _BLOOM_LENGTH
    return ModelSpec.from_config(ARCHITECTURES[family], family, defaults | raw)


def _refuse_unsupported_layers(spec: ModelSpec) -> None:
    """Refuses all layers but those of one mixer, one MLP and plain residual connections."""
    for layer in spec.layers:
        if len(layer.mixers) != 1:
            raise CheckpointError("layers without attention, or with a second mixer beside it, are not supported.")
        if layer.residual_mix:
            raise CheckpointError("mixed residual streams (hc_mult, attn_res_block_size) are not supported.")


def _refuse_unsupported_mlps(spec: ModelSpec) -> None:
    """Refuses all MLPs but those that `decoder.py` runs. It stacks their weights, so those of a kind must be alike."""
    if spec.experts and spec.family not in _DEFAULTED_MOE_KEYS:
        raise CheckpointError(f"experts (num_experts) are not supported in a {spec.family} model.")
    mlps = dict.fromkeys(layer.mlp for layer in spec.layers)
    for mlp in mlps:
        if not _is_supported_mlp(mlp, gated=spec.family not in _LAYER_NORM_FAMILIES):
            raise CheckpointError(f"layers with {mlp or 'no MLP'} are not supported.")
    if len(mlps) > len(set(map(type, mlps))):
        raise CheckpointError("layers whose MLPs differ in size are not supported.")


def _is_supported_mlp(mlp: object, gated: bool) -> bool:
    """Says whether it is the family's dense MLP or routed experts, with no other field set."""
    if type(mlp) is DenseMlpSpec:
        return mlp == DenseMlpSpec(mlp.intermediate_size, gated=gated)
    if type(mlp) is MoeSpec:
        return mlp == MoeSpec(
            mlp.num_experts, mlp.experts_per_token, mlp.intermediate_size, mlp.shared_intermediate_size
        )
    return False


def _model_config(
    spec: ModelSpec,
    attention: dict[Mixer, AttentionImpl],
    hf_config: Any,
    quant_config: QuantizationConfig | None,
    generation: dict[str, Any],
) -> ModelConfig:
    if not spec.max_len:
        raise ValueError("max_position_embeddings is 0.")
    family = spec.family
    mlp = spec.experts or spec.layers[0].mlp
    dense_sizes = {index: layer.mlp.intermediate_size for index, layer in enumerate(spec.layers) if layer.mlp != mlp}
    eos_token_ids = _id_set(hf_config.eos_token_id) | _id_set(generation.get("eos_token_id"))
    layer_norm = family in _LAYER_NORM_FAMILIES
    learned_positions = hf_config.n_positions if family == "gpt2" else 0
    max_len = min(spec.max_len, learned_positions or spec.max_len)
    has_longrope = family == "phi3" and hf_config.rope_parameters["rope_type"] == "longrope"
    if has_longrope:
        # Past this length transformers changes every position's frequencies, which voids the KV cache.
        max_len = min(max_len, hf_config.rope_parameters["original_max_position_embeddings"])
    return ModelConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=mlp.intermediate_size,
        num_layers=spec.num_layers,
        max_position_embeddings=max_len,
        rms_norm_eps=hf_config.layer_norm_epsilon if layer_norm else hf_config.rms_norm_eps,
        attention=tuple(attention[layer.mixer].for_layer(index, hf_config) for index, layer in enumerate(spec.layers)),
        windows=tuple(layer.mixer.window for layer in spec.layers),
        mlp_bias=layer_norm or (family in ("llama", "smollm3") and hf_config.mlp_bias),
        tie_word_embeddings=spec.tied_embeddings,
        eos_token_ids=tuple(sorted(eos_token_ids)),
        checkpoint_dtype=hf_config.dtype,
        quant_config=quant_config,
        family=family,
        learned_positions=learned_positions,
        has_longrope=has_longrope,
        experts=read_experts(mlp, family, hf_config) if isinstance(mlp, MoeSpec) else None,
        dense_layers=tuple(dense_sizes),
        dense_size=max(dense_sizes.values(), default=0),
    )


def _id_set(ids: int | list[int] | None) -> set[int]:
    if isinstance(ids, int):
        return {ids}
    return set(ids or ())
