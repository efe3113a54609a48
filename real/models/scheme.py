"""Reads the `quantization_config` of a compressed-tensors checkpoint, and refuses by name what the kernels lack."""

from dataclasses import dataclass
from typing import Any

from testbed.kernels.quantization import MIN_GROUP

_NAMES = {("int", 8): "int8", ("float", 8): "fp8", ("int", 4): "w4a16"}
_PACKED = "pack-quantized"
_LAYOUTS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")


class UnsupportedSchemeError(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"checkpoints {what} are not supported. The real engine reads compressed-tensors with symmetric INT8, "
            "FP8 or INT4 weights, or quantises a plain model with --quantization."
        )


@dataclass(frozen=True)
class Scheme:
    name: str
    """As `--quantization` has it."""
    group: int | None = None
    """The inputs that share a scale. In a checkpoint None is all of them, and otherwise the format's usual number."""
    per_tensor: bool = False
    packed: bool = False
    """Whether the codes are stored in int32."""
    quantizes_activations: bool = False
    quantizes_kv: bool = False


def parse_scheme(config: Any) -> Scheme | None:
    """None for a plain checkpoint. Raises UnsupportedSchemeError, or ValueError for a config that makes no sense."""
    if not config:
        return None
    try:
        return _parsed(config)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"quantization_config is damaged: {fault}.") from error


def _parsed(config: dict[str, Any]) -> Scheme:
    if (method := config.get("quant_method", "an unnamed method")) != "compressed-tensors":
        raise UnsupportedSchemeError(f"quantised with {method}")
    if (kv := config.get("kv_cache_scheme")) and (kv.get("type"), kv.get("num_bits", 8)) != ("float", 8):
        raise UnsupportedSchemeError("with a kv_cache_scheme other than FP8")
    if config.get("transform_config"):
        raise UnsupportedSchemeError("with rotated weights (transform_config)")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedSchemeError(f"stored as {sparsity}")
    schemes = {_of_group(group, config) for group in config["config_groups"].values()}
    if len(schemes) != 1:
        raise UnsupportedSchemeError("that mix formats" if schemes else "that quantise no weights")
    return schemes.pop()


def _of_group(group: dict[str, Any], config: dict[str, Any]) -> Scheme:
    """What is left out has the defaults of compressed-tensors."""
    if not (weights := group["weights"]):
        raise UnsupportedSchemeError("that quantise no weights")
    kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    layout = group.get("format") or config["format"]
    if (kind, bits) not in _NAMES:
        raise UnsupportedSchemeError(f"with {bits}-bit {kind} weights")
    if layout not in _LAYOUTS or (kind == "float" and layout == _PACKED):
        raise UnsupportedSchemeError(f"with {kind} weights in the format {layout}")
    if strategy not in ("tensor", "channel", "group"):
        raise UnsupportedSchemeError(f"with scales by {strategy}")
    if strategy == "group" and (type(size) is not int or size < 1 or size % MIN_GROUP):
        raise UnsupportedSchemeError(f"with a group_size of {size}, which is no multiple of {MIN_GROUP},")
    if not weights.get("symmetric", True):
        raise UnsupportedSchemeError("with zero points (asymmetric weights)")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise UnsupportedSchemeError("with GPTQ's reordered groups (actorder)")
    return Scheme(
        name=_NAMES[kind, bits],
        group=size if strategy == "group" else None,
        per_tensor=strategy == "tensor",
        packed=layout == _PACKED,
        quantizes_activations=bool(group.get("input_activations") or group.get("output_activations")),
        quantizes_kv=bool(config.get("kv_cache_scheme")),
    )
