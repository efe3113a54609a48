"""Where quantised weights come from: a plain model that is rounded as it loads, or a compressed-tensors checkpoint."""

import torch

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.quantization import MIN_GROUP, WEIGHT_DTYPES, Quantized, pack_int4, quantize
from testbed.real.models.checkpoint import Checkpoint
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.scheme import Scheme
from testbed.real.models.weights import QuantizedSource, Source


def check_format_name(name: str | None) -> None:
    if name not in (None, "none", *WEIGHT_DTYPES):
        raise InputError(
            f"--quantization {name} can only be simulated. The real engine has {', '.join(WEIGHT_DTYPES)}."
        )


def chosen_scheme(settings: Settings, config: ModelConfig) -> Scheme | None:
    """What a checkpoint asks for beyond its weights is left out only if a flag says so. Raises CheckpointError."""
    name, stored = settings.quantization, config.scheme
    if config.experts and (stored or name not in (None, "none")):
        raise CheckpointError("the real engine does not run experts with quantised weights. Use 16 or 32 bits.")
    if not stored:
        return Scheme(name) if name and name != "none" else None
    if name not in (None, stored.name):
        raise CheckpointError(f"its weights are {stored.name} already, so --quantization {name} cannot apply.")
    if stored.quantizes_activations and not name:
        raise CheckpointError(
            "it calls for activation quantisation, which the real engine lacks. "
            f"Pass --quantization {stored.name} to run its weights with activations as they are."
        )
    if stored.quantizes_kv and "kv_cache_dtype" not in settings.model_fields_set:
        raise CheckpointError(
            "it calls for a KV cache with scales (kv_cache_scheme), which the real engine lacks. "
            "Pass --kv-cache-dtype fp8 to do without the scales, or bfloat16 or float16 for a 16-bit cache."
        )
    return stored


def narrows_tables(settings: Settings, config: ModelConfig) -> bool:
    """Small models tie their head to the embedding, and it would be a third of what a step in INT8 reads.

    The other formats would cost it too much precision, and in a large model it matters little.
    """
    return settings.quantization == "int8" and config.tie_word_embeddings and not config.scheme


def quantizing(
    source: Source, scheme: Scheme | None, dtype: torch.dtype, device: torch.device
) -> QuantizedSource | None:
    if not scheme:
        return None
    return lambda name, shape: quantize(source(f"{name}.weight", shape).to(device, dtype), scheme.name, scheme.group)


def stored_quantized(checkpoint: Checkpoint, scheme: Scheme, dtype: torch.dtype) -> QuantizedSource:
    """Raises CheckpointError, as does the source."""
    for table in ("lm_head", "model.embed_tokens"):
        if f"{table}.weight_scale" in checkpoint:
            raise CheckpointError(f"{table} is quantised, and the real engine takes that only of the layers' matrices.")

    def read(name: str, shape: tuple[int, int]) -> Quantized:
        (outputs, inputs), scale_name = shape, f"{name}.weight_scale"
        if scale_name not in checkpoint:
            raise CheckpointError(f"the weights lack {scale_name}. Every layer's matrices must be quantised alike.")
        if f"{name}.weight_g_idx" in checkpoint:
            raise CheckpointError(f"{name}.weight_g_idx reorders groups as GPTQ does, which is not supported.")
        if inputs % (multiple := scheme.group or (MIN_GROUP if scheme.packed or scheme.name == "w4a16" else 1)):
            raise CheckpointError(f"{name} has {inputs} inputs, and its format needs a multiple of {multiple}.")
        groups = inputs // (scheme.group or inputs)
        scales = checkpoint.read(scale_name, (1,) if scheme.per_tensor else (outputs, groups)).to(dtype)
        if not scales.isfinite().all():
            raise CheckpointError(f"{scale_name} holds a value that is not finite in {dtype}.")
        return Quantized(_codes(checkpoint, scheme, name, shape), scales.expand(outputs, groups))

    return read


def _codes(checkpoint: Checkpoint, scheme: Scheme, name: str, shape: tuple[int, int]) -> torch.Tensor:
    (outputs, inputs), has_nibbles = shape, scheme.name == "w4a16"
    if scheme.packed:
        words = checkpoint.read_codes(
            f"{name}.weight_packed", (outputs, inputs // (8 if has_nibbles else 4)), torch.int32
        )
        # Packed bytes have 128 added.
        return words if has_nibbles else words.view(torch.int8) ^ -128
    if scheme.name == "fp8":
        codes = checkpoint.read_codes(f"{name}.weight", shape, torch.float8_e4m3fn).view(torch.uint8)
        # The kernels would take it for a number.
        if (codes & 0x7F).max() == 0x7F:
            raise CheckpointError(f"{name}.weight holds NaN. Download it again.")
        return codes
    codes = checkpoint.read_codes(f"{name}.weight", shape, torch.int8)
    if has_nibbles and not -8 <= codes.min() <= codes.max() <= 7:
        raise CheckpointError(f"{name}.weight holds values beyond the 4 bits that config.json gives it.")
    return pack_int4(codes) if has_nibbles else codes
