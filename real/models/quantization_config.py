"""Reads a checkpoint's `quantization_config`, and refuses by name what the kernels lack."""

from dataclasses import dataclass
from typing import Any

import torch

from testbed.kernels.quantization import MIN_GROUP

# The value of `--quantization` for each type and number of bits.
_NAMES = {("int", 8): "int8", ("float", 8): "fp8", ("int", 4): "w4a16"}
_PACKED = "pack-quantized"
_LAYOUTS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")


class UnsupportedQuantizationError(Exception):
    """The config is sound, but the engine has no kernels for it."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"checkpoints {what} are not supported. The real engine reads compressed-tensors, AWQ, GPTQ and FP8 with "
            "INT8, FP8 or INT4 weights, or quantises a plain model with --quantization."
        )


@dataclass(frozen=True)
class QuantizationConfig:
    """How the layers' matrices are quantised."""

    # As `--quantization` has it.
    name: str
    # How many inputs share a scale. In a checkpoint None is all of them, and otherwise the format's usual number.
    group_size: int | None = None
    # The checkpoint's `quant_method`, which says how its tensors are laid out.
    method: str = "compressed-tensors"
    # More than 1 where scales are by block.
    outputs_per_scale: int = 1
    per_tensor: bool = False
    symmetric: bool = True
    # As GPTQ's first format does.
    stores_zero_points_less_one: bool = False
    # Whether a tensor gives each input's group (act-order).
    reorders_groups: bool = False
    # Whether the codes are stored in int32.
    packed: bool = False
    quantizes_activations: bool = False
    # Whether it does so as the engine can: inputs only, in the weights' format, by each token's largest value.
    has_dynamic_activations: bool = False
    # Whether `--kv-cache-dtype auto` is FP8.
    quantizes_kv: bool = False
    # The rest is known only once `with_widening` has seen the tensors.
    has_kv_scales: bool = False
    scale_dtype: torch.dtype | None = None
    # One of the layers' matrices that is stored unquantised, if any is.
    ignored_module: str | None = None
    # The LM head and the first router, if they are stored quantised. The engine holds them in the model's type.
    dequantized_modules: tuple[str, ...] = ()

    @property
    def bits(self) -> int:
        return 4 if self.name == "w4a16" else 8

    @property
    def why_dequantized(self) -> str | None:
        """Why no quantised format of the kernels holds these weights, or None if one does."""
        if self.ignored_module:
            return f"it leaves {self.ignored_module} unquantised and the engine has one format for all layers"
        if self.reorders_groups:
            return "its groups are reordered (act-order)"
        if not self.symmetric and self.bits == 8:
            return "its 8-bit weights have zero points"
        return None

    @property
    def loaded_as(self) -> str | None:
        """The narrowest format of the kernels that holds these weights, or None for the model's type."""
        if self.why_dequantized:
            return None
        return self.name if self.symmetric else "int8"

    @property
    def is_widened(self) -> bool:
        return self.loaded_as != self.name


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
    parsers = {"compressed-tensors": _parse_compressed, "awq": _parse_awq, "gptq": _parse_gptq, "fp8": _parse_fp8}
    if method not in parsers:
        raise UnsupportedQuantizationError(f"quantised with {method}")
    return parsers[method](config)


def _parse_awq(config: dict[str, Any]) -> QuantizationConfig:
    # AutoAWQ's own file has the first names, and config.json the second.
    bits = config.get("w_bit") or config["bits"]
    size = config.get("q_group_size") or config["group_size"]
    layout = (config.get("version") or config.get("format") or "gemm").lower()
    if bits != 4:
        raise UnsupportedQuantizationError(f"with {bits}-bit AWQ weights")
    if layout != "gemm":
        raise UnsupportedQuantizationError(f"in AWQ's version {layout}")
    if config.get("backend") == "llm-awq":
        raise UnsupportedQuantizationError("for AWQ's backend llm-awq")
    if not config.get("zero_point", True):
        raise UnsupportedQuantizationError("of AWQ without a zero_point")
    return QuantizationConfig("w4a16", _group_size(size), method="awq", symmetric=False, packed=True)


def _parse_gptq(config: dict[str, Any]) -> QuantizationConfig:
    bits = config["bits"]
    size = _group_size(config["group_size"])
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if config.get("is_marlin_format"):
        layout = "marlin"
    if ("int", bits) not in _NAMES:
        raise UnsupportedQuantizationError(f"with {bits}-bit GPTQ weights")
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedQuantizationError(f"in GPTQ's checkpoint_format {layout}")
    # A pattern that starts with "-:" only leaves modules unquantised.
    if any(changes and not pattern.startswith("-:") for pattern, changes in (config.get("dynamic") or {}).items()):
        raise UnsupportedQuantizationError("that mix formats (dynamic)")
    for key in ("adapter", "rotation"):
        if config.get(key):
            raise UnsupportedQuantizationError(f"with GPTQ's {key}")
    return QuantizationConfig(
        name=_NAMES["int", bits],
        group_size=size,
        method="gptq",
        symmetric=bool(config.get("sym", True)),
        stores_zero_points_less_one=layout == "gptq",
        reorders_groups=bool(size and config.get("desc_act") and not config.get("static_groups")),
        packed=True,
    )


def _parse_fp8(config: dict[str, Any]) -> QuantizationConfig:
    block = config.get("weight_block_size")
    outputs, inputs = _block_shape(block) if block else (1, None)
    return QuantizationConfig(
        name="fp8",
        group_size=inputs,
        method="fp8",
        outputs_per_scale=outputs,
        per_tensor=not block,
        quantizes_activations=True,
        has_dynamic_activations=not block and config.get("activation_scheme", "dynamic") == "dynamic",
    )


def _group_size(size: Any) -> int | None:
    """Checks a `group_size`, and returns None for -1, which is a whole row."""
    if size == -1:
        return None
    if type(size) is not int or size < 1 or size % MIN_GROUP:
        raise UnsupportedQuantizationError(f"with a group_size of {size}, which is no multiple of {MIN_GROUP},")
    return size


def _block_shape(block: Any) -> tuple[int, int | None]:
    """Returns how many outputs and how many inputs share a scale."""
    if not isinstance(block, list) or len(block) != 2 or type(block[0]) is not int or block[0] < 1:
        raise UnsupportedQuantizationError(f"with scales by blocks of {block}")
    return block[0], _group_size(block[1])


def _parse_compressed(config: dict[str, Any]) -> QuantizationConfig:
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
    if strategy not in ("tensor", "channel", "group", "block"):
        raise UnsupportedQuantizationError(f"with scales by {strategy}")
    symmetric = bool(weights.get("symmetric", True))
    if kind == "float" and not symmetric:
        raise UnsupportedQuantizationError("with zero points for FP8 weights")
    if strategy == "block" and kind != "float":
        raise UnsupportedQuantizationError("with scales by block for integers")
    outputs = 1
    inputs = None
    if strategy == "group":
        inputs = _group_size(size)
    elif strategy == "block":
        outputs, inputs = _block_shape(weights["block_structure"])
    return QuantizationConfig(
        name=_NAMES[kind, bits],
        group_size=inputs,
        outputs_per_scale=outputs,
        symmetric=symmetric,
        reorders_groups=bool(inputs) and weights.get("actorder") in ("group", "dynamic", True),
        per_tensor=strategy == "tensor",
        packed=layout == _PACKED,
        quantizes_activations=bool(group.get("input_activations") or group.get("output_activations")),
        has_dynamic_activations=bits == 8 and not inputs and _is_dynamic_by_token(group, kind),
        quantizes_kv=bool(config.get("kv_cache_scheme")),
    )


def _is_dynamic_by_token(group: dict[str, Any], kind: str) -> bool:
    """Returns whether a group quantises only its inputs, to 8 bits of this kind, symmetrically and token by token."""
    inputs = {"type": "int", "num_bits": 8, "symmetric": True} | (group.get("input_activations") or {})
    wanted = {"type": kind, "num_bits": 8, "symmetric": True, "strategy": "token", "dynamic": True}
    return wanted.items() <= inputs.items() and not group.get("output_activations")
