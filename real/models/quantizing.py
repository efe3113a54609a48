"""Where quantised weights come from: a plain model that is rounded as it loads, or a quantised checkpoint."""

import torch

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.quantization import WEIGHT_DTYPES, Quantized, quantize
from testbed.real.models.attention.base import Feature, require_feature
from testbed.real.models.checkpoint import Checkpoint
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.quantization_config import QuantizationConfig
from testbed.real.models.stored_matrices import StoredMatrix
from testbed.real.models.weights import QuantizedSource, Source


def check_format_name(name: str | None) -> None:
    """Refuses a value of `--quantization` that the engine has no kernels for."""
    if name not in (None, "none", *WEIGHT_DTYPES):
        raise InputError(
            f"--quantization {name} can only be simulated. The real engine has {', '.join(WEIGHT_DTYPES)}."
        )


def choose_quantization(settings: Settings, config: ModelConfig) -> QuantizationConfig | None:
    """Returns how the weights are to be quantised: as the checkpoint is, or else as `--quantization` says.

    Raises CheckpointError.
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
    if stored and not (stored.has_dynamic_activations and stored.loaded_as):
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
) -> QuantizedSource | None:
    """Returns a source that quantises the weights of `source` as it reads them, or None if they are to stay plain."""
    loaded_as = quant_config.loaded_as
    if not loaded_as:
        return None

    def read(name: str, shape: tuple[int, int]) -> Quantized:
        weight = source(f"{name}.weight", shape).to(device, dtype)
        return quantize(weight, loaded_as, quant_config.group_size)

    return read


def checkpoint_source(checkpoint: Checkpoint, quant_config: QuantizationConfig, dtype: torch.dtype) -> QuantizedSource:
    """Returns a source of the weights that a checkpoint stores quantised. The source raises CheckpointError."""

    def read(name: str, shape: tuple[int, int]) -> Quantized:
        return StoredMatrix(checkpoint, quant_config, name, *shape).quantized(dtype)

    return read
