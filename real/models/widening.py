"""Decides what of a quantised checkpoint is held in a wider format than it is stored in, and tells the user."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from testbed.config.settings import Settings
from testbed.kernels.quantization import CACHE_DTYPES
from testbed.real.models.checkpoint import Checkpoint
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.quantization_config import QuantizationConfig
from testbed.real.models.stored_matrices import SCALE_NAMES, StoredMatrix, scale_name
from testbed.real.models.weights import Source

_LAYER_MATRIX = re.compile(r"(model\.layers\.(\d+)\..*(?:_proj\w*|\.w[123]))\.weight")
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")


def with_widening(config: ModelConfig, settings: Settings, checkpoint: Checkpoint | None) -> ModelConfig:
    """Completes the config's quantisation from the flags and the stored tensors. Raises CheckpointError."""
    stored = config.quant_config
    if not stored:
        return config
    stored = replace(stored, has_kv_scales=stored.quantizes_kv)
    if "kv_cache_dtype" not in settings.model_fields_set:
        # The FP8 cache has no scales, and without them it could cut off keys that the checkpoint keeps.
        stored = replace(stored, quantizes_kv=False)
    if checkpoint:
        stored = _with_tensors(stored, config, checkpoint)
    if settings.quantize_activations and not stored.loaded_as:
        raise CheckpointError(f"{stored.why_dequantized}, so it is dequantised. Leave out --quantize-activations.")
    is_tied = config.tie_word_embeddings and "lm_head" not in stored.dequantized_modules
    return replace(config, quant_config=stored, tie_word_embeddings=is_tied)


def _with_tensors(stored: QuantizationConfig, config: ModelConfig, checkpoint: Checkpoint) -> QuantizationConfig:
    """Adds what only the tensors tell. Each format matches its ignore list in its own way, and they are the outcome."""
    if scale_name(checkpoint, "model.embed_tokens"):
        raise CheckpointError("model.embed_tokens is quantised, which is not supported.")
    matches = filter(None, map(_LAYER_MATRIX.fullmatch, checkpoint))
    # Layers past the last are a draft's.
    matrices = (match[1] for match in matches if int(match[2]) < config.num_layers)
    always_plain = ["lm_head"]
    if config.experts:
        first_with_experts = config.mlp_groups[0].layers[0]
        always_plain.append(f"model.layers.{first_with_experts}.{config.experts.module}.gate")
    scales = (name for name in checkpoint if name.rpartition(".")[2] in SCALE_NAMES)
    return replace(
        stored,
        scale_dtype=next(map(checkpoint.dtype_of, scales), None),
        ignored_module=next((name for name in matrices if not scale_name(checkpoint, name)), None),
        dequantized_modules=tuple(name for name in always_plain if scale_name(checkpoint, name)),
        has_kv_scales=stored.has_kv_scales or any(name.endswith(_KV_SCALES) for name in checkpoint),
    )


def dequantizing_source(checkpoint: Checkpoint, stored: QuantizationConfig) -> Source:
    """Returns a source of plain tensors, which dequantises those that are stored quantised."""

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        module, _, tensor = name.rpartition(".")
        if tensor == "weight" and len(shape) == 2 and scale_name(checkpoint, module):
            return StoredMatrix(checkpoint, stored, module, *shape).dequantized()
        return checkpoint.read(name, shape)

    return read


def widening_notices(settings: Settings, config: ModelConfig, dtype: torch.dtype) -> list[str]:
    """Returns a warning for each way in which the engine does not run a checkpoint as it is stored."""
    stored = config.quant_config
    if not stored:
        return []
    wide = str(dtype).removeprefix("torch.")
    notices = []
    if not stored.loaded_as:
        notices.append(
            f"The checkpoint's weights are all dequantised to {wide}, since {stored.why_dequantized}. "
            "Memory and speed are those of an unquantised model."
        )
    elif stored.is_widened:
        notices.append(
            "The checkpoint's 4-bit weights are widened to int8, since the kernels have no zero points. "
            "Their values are the same, and they take twice the memory."
        )
    if stored.loaded_as and stored.scale_dtype not in (None, dtype) and dtype != torch.float32:
        notices.append(f"The checkpoint's weight scales are rounded to {wide}, the model's type.")
    if stored.loaded_as and stored.dequantized_modules:
        notices.append(f"The checkpoint's quantised LM head or routers are dequantised to {wide}.")
    is_per_token = stored.has_dynamic_activations and stored.loaded_as
    if stored.quantizes_activations and not is_per_token and settings.quantize_activations is None:
        notices.append(f"Activations stay in {wide}: the engine cannot quantise them as this checkpoint calls for.")
    if stored.has_kv_scales:
        notices += _kv_notices(settings, stored, wide)
    return notices


def _kv_notices(settings: Settings, stored: QuantizationConfig, wide: str) -> list[str]:
    is_auto = settings.kv_cache_dtype == "auto"
    if settings.kv_cache_dtype in CACHE_DTYPES or (is_auto and stored.quantizes_kv):
        return ["The checkpoint's KV scales are not applied: the FP8 cache has none."]
    if is_auto:
        return [
            f"The KV cache stays in {wide}, since the engine's FP8 cache cannot apply the checkpoint's KV scales. "
            "With --kv-cache-dtype fp8 more tokens fit, without the scales."
        ]
    return []
