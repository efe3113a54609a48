"""Weight formats: their size, and which of a GPU's units do their arithmetic."""

from dataclasses import dataclass
from typing import Any

from testbed.cost.gpus import Gpu
from testbed.cost.models import Model
from testbed.errors import InputError

ACTIVATION_BYTES = 2
# The settings that narrow the weights and the KV cache, on the real engine as in a simulation.
FORMAT_SETTINGS = ("quantization", "kv_cache_dtype")


@dataclass(frozen=True)
class Format:
    name: str
    # With the scales.
    weight_bytes: float
    # Whether activations are quantised too, by one more kernel before each product.
    quantizes_activations: bool
    peak_tflops: float
    # The kernel tables that describe it, nearest first.
    curves: tuple[str, ...]


def weight_format(name: str, gpu: Gpu) -> Format:
    """Where the GPU has no units for a format, its weights are widened to 16 bits inside the product."""
    weight_bytes, peak_tflops, curves = {
        "none": (2, None, ()),
        "fp8": (1, gpu.fp8_tflops, ("fp8",)),
        "fp8_block": (1, gpu.fp8_tflops, ("fp8_block", "fp8")),
        "int8": (1, gpu.int8_tops, ("fp8",)),
        # A 16-bit scale for each 128 weights, an 8-bit one for each 16, and an 8-bit one for each 32.
        "w4a16": (0.5 + 2 / 128, None, ()),
        "nvfp4": (0.5 + 1 / 16, gpu.fp4_tflops, ("nvfp4", "fp8")),
        # Blackwell multiplies these by 8-bit activations, in the kernels that it has for NVFP4.
        "mxfp4": (0.5 + 1 / 32, gpu.fp4_tflops and gpu.fp8_tflops, ("nvfp4", "fp8")),
    }[name]
    if peak_tflops:
        return Format(name, weight_bytes, True, peak_tflops, (*curves, "none"))
    return Format(name, weight_bytes, False, gpu.bf16_tflops, ("w4a16", "none") if weight_bytes < 1 else ("none",))


def checkpoint_format(model: Model) -> str:
    """The format that a config's `quantization_config` describes. Raises `InputError` for any other."""
    config = model.quantization
    method = str(config.get("quant_method", "modelopt" if "quant_algo" in config else "unnamed"))
    found = None
    if not config:
        found = "none"
    elif method in ("fp8", "fbgemm_fp8"):
        found = "fp8_block" if config.get("weight_block_size") else "fp8"
    elif method == "mxfp4":
        found = method
    elif method == "modelopt":
        found = {"FP8": "fp8", "NVFP4": "nvfp4"}.get(str(config.get("quant_algo")))
    elif method == "compressed-tensors":
        found = _compressed_tensors_format(config)
    if found is None:
        raise InputError(
            f"--model {model.name}: a checkpoint quantised with {method} cannot be priced as it is. "
            "Name the nearest format with --quantization, such as w4a16."
        )
    return found


def _compressed_tensors_format(config: dict[str, Any]) -> str | None:
    try:
        (group,) = config["config_groups"].values()
        weights = group["weights"]
        scheme = (weights["type"], weights["num_bits"], bool(group.get("input_activations")))
        name = {
            ("float", 8, True): "fp8",
            ("int", 8, True): "int8",
            ("int", 4, False): "w4a16",
            ("float", 4, True): "nvfp4",
        }[scheme]
    except (KeyError, ValueError, TypeError, AttributeError):
        return None
    return "fp8_block" if name == "fp8" and weights.get("strategy") == "block" else name
