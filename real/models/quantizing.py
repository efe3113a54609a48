"""Where quantised weights come from: a plain model that is rounded as it loads, or a compressed-tensors checkpoint."""

import torch

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.quantization import MIN_GROUP, WEIGHT_DTYPES, Quantized, pack_int4, quantize
from testbed.real.models.attention.base import Feature, require_feature
from testbed.real.models.checkpoint import Checkpoint
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.quantization_config import QuantizationConfig
from testbed.real.models.weights import QuantizedSource, Source


def check_format_name(name: str | None) -> None:
    """Refuses a value of `--quantization` that the engine has no kernels for."""
    if name not in (None, "none", *WEIGHT_DTYPES):
        raise InputError(
            f"--quantization {name} can only be simulated. The real engine has {', '.join(WEIGHT_DTYPES)}."
        )


def choose_quantization(settings: Settings, config: ModelConfig) -> QuantizationConfig | None:
    """Returns how the weights are to be quantised: as the checkpoint is, or else as `--quantization` says.

    What a checkpoint asks for beyond its weights is left out only if a flag says so. Raises CheckpointError.
    """
    name = settings.quantization
    stored = config.quant_config
    if stored or name not in (None, "none"):
        require_feature(config.attention, Feature.QUANTIZED_WEIGHTS)
    if not stored:
        named = QuantizationConfig(name) if name and name != "none" else None
        _check_activations_flag(settings, named)
        return named
    if name not in (None, stored.name):
        raise CheckpointError(f"its weights are {stored.name} already, so --quantization {name} cannot apply.")
    _check_activations_flag(settings, stored)
    if settings.quantize_activations and not stored.quantizes_activations:
        raise CheckpointError("it was quantised for 16-bit activations. Leave out --quantize-activations.")
    is_overridden = name or settings.quantize_activations is not None
    if stored.quantizes_activations and not (stored.has_dynamic_activations or is_overridden):
        raise CheckpointError(
            "it calls for activation quantisation other than to 8 bits by each token's largest value, which is all "
            f"that the real engine has. Pass --quantization {stored.name} to take only its weights."
        )
    if stored.quantizes_kv and "kv_cache_dtype" not in settings.model_fields_set:
        raise CheckpointError(
            "it calls for a KV cache with scales (kv_cache_scheme), which the real engine lacks. "
            "Pass --kv-cache-dtype fp8 to do without the scales, or bfloat16 or float16 for a 16-bit cache."
        )
    return stored


def _check_activations_flag(settings: Settings, weights: QuantizationConfig | None) -> None:
    if settings.quantize_activations and (not weights or weights.name == "w4a16" or weights.group_size):
        raise CheckpointError(
            "--quantize-activations needs int8 or fp8 weights with one scale for each output. "
            "Leave it out, or add --quantization fp8 to a plain model."
        )


def activation_rule(settings: Settings, config: ModelConfig) -> bool | None:
    """Says whether all products quantise their activations or none does, or returns None for a GPU's large products.

    Shared KV is named by it, so a model whose activations cannot be quantised has one answer under any flags.
    """
    if settings.quantize_activations is not None:
        return settings.quantize_activations
    stored = config.quant_config
    if stored and not stored.has_dynamic_activations:
        return False
    if settings.quantization in ("int8", "fp8"):
        return None
    return bool(stored)


def quantizes_embeddings(settings: Settings, config: ModelConfig) -> bool:
    """Says whether to quantise the embedding and the LM head too.

    Small models tie their head to the embedding, and it would be a third of what a step in INT8 reads.
    The other formats would cost it too much precision, and in a large model it matters little.
    """
    return settings.quantization == "int8" and config.tie_word_embeddings and not config.quant_config


def quantizing_source(
    source: Source, quant_config: QuantizationConfig, dtype: torch.dtype, device: torch.device
) -> QuantizedSource:
    """Returns a source that quantises the weights of `source` as it reads them."""

    def read(name: str, shape: tuple[int, int]) -> Quantized:
        weight = source(f"{name}.weight", shape).to(device, dtype)
        return quantize(weight, quant_config.name, quant_config.group_size)

    return read


def checkpoint_source(checkpoint: Checkpoint, quant_config: QuantizationConfig, dtype: torch.dtype) -> QuantizedSource:
    """Returns a source of the weights that a checkpoint stores quantised. Both raise CheckpointError."""
    for table in ("lm_head", "model.embed_tokens"):
        if f"{table}.weight_scale" in checkpoint:
            raise CheckpointError(f"{table} is quantised, and the real engine takes that only of the layers' matrices.")

    def read(name: str, shape: tuple[int, int]) -> Quantized:
        _check_module(checkpoint, quant_config, name, inputs=shape[1])
        scales = _read_scales(checkpoint, quant_config, name, shape, dtype)
        return Quantized(_read_codes(checkpoint, quant_config, name, shape), scales)

    return read


def _check_module(checkpoint: Checkpoint, quant_config: QuantizationConfig, name: str, inputs: int) -> None:
    if f"{name}.weight_scale" not in checkpoint:
        raise CheckpointError(f"the weights lack {name}.weight_scale. Every layer's matrices must be quantised alike.")
    if f"{name}.weight_g_idx" in checkpoint:
        raise CheckpointError(f"{name}.weight_g_idx reorders groups as GPTQ does, which is not supported.")
    multiple = quant_config.group_size
    if not multiple and (quant_config.packed or quant_config.name == "w4a16"):
        multiple = MIN_GROUP
    if multiple and inputs % multiple:
        raise CheckpointError(f"{name} has {inputs} inputs, and its format needs a multiple of {multiple}.")


def _read_scales(
    checkpoint: Checkpoint, quant_config: QuantizationConfig, name: str, shape: tuple[int, int], dtype: torch.dtype
) -> torch.Tensor:
    """Returns a module's scales as `[outputs, groups]`."""
    outputs, inputs = shape
    groups = inputs // (quant_config.group_size or inputs)
    stored_shape = (1,) if quant_config.per_tensor else (outputs, groups)
    scales = checkpoint.read(f"{name}.weight_scale", stored_shape).to(dtype)
    if not scales.isfinite().all():
        raise CheckpointError(f"{name}.weight_scale holds a value that is not finite in {dtype}.")
    return scales.expand(outputs, groups)


def _read_codes(
    checkpoint: Checkpoint, quant_config: QuantizationConfig, name: str, shape: tuple[int, int]
) -> torch.Tensor:
    """Returns a module's quantised weights, in the type that the kernels take."""
    outputs, inputs = shape
    is_int4 = quant_config.name == "w4a16"
    if quant_config.packed and is_int4:
        return checkpoint.read_codes(f"{name}.weight_packed", (outputs, inputs // 8), torch.int32)
    if quant_config.packed:
        words = checkpoint.read_codes(f"{name}.weight_packed", (outputs, inputs // 4), torch.int32)
        # Packed bytes have 128 added.
        return words.view(torch.int8) ^ -128
    if quant_config.name == "fp8":
        codes = checkpoint.read_codes(f"{name}.weight", shape, torch.float8_e4m3fn).view(torch.uint8)
        # This is NaN, which the kernels would take for a number.
        if (codes & 0x7F).max() == 0x7F:
            raise CheckpointError(f"{name}.weight holds NaN. Download it again.")
        return codes
    codes = checkpoint.read_codes(f"{name}.weight", shape, torch.int8)
    if not is_int4:
        return codes
    if codes.min() < -8 or codes.max() > 7:
        raise CheckpointError(f"{name}.weight holds values beyond the 4 bits that config.json gives it.")
    return pack_int4(codes)
