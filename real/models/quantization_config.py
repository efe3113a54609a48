"""Reads the `quantization_config` of a compressed-tensors checkpoint, and refuses by name what the kernels lack."""

from dataclasses import dataclass
from typing import Any

from testbed.kernels.quantization import MIN_GROUP

# The value of `--quantization` for each type and number of bits.
_NAMES = {("int", 8): "int8", ("float", 8): "fp8", ("int", 4): "w4a16"}
_PACKED = "pack-quantized"
_LAYOUTS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")


class UnsupportedQuantizationError(Exception):
    """The config is sound, but the engine has no kernels for it."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"checkpoints {what} are not supported. The real engine reads compressed-tensors with symmetric INT8, "
            "FP8 or INT4 weights, or quantises a plain model with --quantization."
        )


@dataclass(frozen=True)
class QuantizationConfig:
    """How the matrices of all layers are quantised."""

    # As `--quantization` has it.
    name: str
    # How many inputs share a scale. In a checkpoint None is all of them, and otherwise the format's usual number.
    group_size: int | None = None
    per_tensor: bool = False
    # Whether the codes are stored in int32.
    packed: bool = False
    quantizes_activations: bool = False
    # Whether it does so as the engine can: inputs only, in the weights' format, by each token's largest value.
    has_dynamic_activations: bool = False
    quantizes_kv: bool = False


def parse_quantization_config(config: Any) -> QuantizationConfig | None:
    """Parses a checkpoint's `quantization_config`, or returns None if it is empty.

    Raises `UnsupportedQuantizationError`, or `ValueError` for a config that makes no sense.
    """
    if not config:
        return None
    try:
        return _parse(config)
    except KeyError as error:
        raise ValueError(f"quantization_config is damaged: it lacks {error}.") from error
    except (TypeError, AttributeError) as error:
        raise ValueError(f"quantization_config is damaged: {error}.") from error


def _parse(config: dict[str, Any]) -> QuantizationConfig:
    method = config.get("quant_method", "an unnamed method")
    if method != "compressed-tensors":
        raise UnsupportedQuantizationError(f"quantised with {method}")
    kv_scheme = config.get("kv_cache_scheme")
    if kv_scheme and (kv_scheme.get("type"), kv_scheme.get("num_bits", 8)) != ("float", 8):
        raise UnsupportedQuantizationError("with a kv_cache_scheme other than FP8")
    if config.get("transform_config"):
        raise UnsupportedQuantizationError("with rotated weights (transform_config)")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise UnsupportedQuantizationError(f"stored as {sparsity}")
    distinct = {_parse_group(group, config) for group in config["config_groups"].values()}
    if not distinct:
        raise UnsupportedQuantizationError("that quantise no weights")
    if len(distinct) > 1:
        raise UnsupportedQuantizationError("that mix formats")
    return distinct.pop()


def _parse_group(group: dict[str, Any], config: dict[str, Any]) -> QuantizationConfig:
    """Parses one of the `config_groups`. What it leaves out has the defaults of compressed-tensors."""
    weights = group["weights"]
    if not weights:
        raise UnsupportedQuantizationError("that quantise no weights")
    kind = weights.get("type", "int")
    bits = weights.get("num_bits", 8)
    size = weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    layout = group.get("format") or config["format"]
    if (kind, bits) not in _NAMES:
        raise UnsupportedQuantizationError(f"with {bits}-bit {kind} weights")
    if layout not in _LAYOUTS or (kind == "float" and layout == _PACKED):
        raise UnsupportedQuantizationError(f"with {kind} weights in the format {layout}")
    if strategy not in ("tensor", "channel", "group"):
        raise UnsupportedQuantizationError(f"with scales by {strategy}")
    if strategy == "group" and (type(size) is not int or size < 1 or size % MIN_GROUP):
        raise UnsupportedQuantizationError(f"with a group_size of {size}, which is no multiple of {MIN_GROUP},")
    if not weights.get("symmetric", True):
        raise UnsupportedQuantizationError("with zero points (asymmetric weights)")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise UnsupportedQuantizationError("with GPTQ's reordered groups (actorder)")
    return QuantizationConfig(
        name=_NAMES[kind, bits],
        group_size=size if strategy == "group" else None,
        per_tensor=strategy == "tensor",
        packed=layout == _PACKED,
        quantizes_activations=bool(group.get("input_activations") or group.get("output_activations")),
        has_dynamic_activations=bits == 8 and strategy != "group" and _is_dynamic_by_token(group, kind),
        quantizes_kv=bool(config.get("kv_cache_scheme")),
    )


def _is_dynamic_by_token(group: dict[str, Any], kind: str) -> bool:
    """Returns whether a group quantises only its inputs, to 8 bits of this kind, symmetrically and token by token."""
    inputs = {"type": "int", "num_bits": 8, "symmetric": True} | (group.get("input_activations") or {})
    wanted = {"type": kind, "num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
    return wanted.items() <= inputs.items() and not group.get("output_activations")
