"""Writes the matrices in this folder from random weights, with AutoGPTQ's rounding, and its or AutoAWQ's packing.

Neither package imports beside today's transformers, so this loads only the modules that it needs:

    pip install --no-deps --target FOLDER autoawq==0.2.9 auto-gptq==0.7.1
    python -m tests.real.packed.write FOLDER

Each file has one layer's tensors. Its metadata has the `quantization_config`, and for each matrix the SHA-256 of the
float32 weights that the package itself dequantises.
"""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

SHAPES = {
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (128, 64),
    "mlp.up_proj": (128, 64),
    "mlp.down_proj": (64, 128),
}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
_CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"},
    "gptq": _GPTQ,
    "gptq-asymmetric": _GPTQ | {"sym": False},
    "gptq-act-order": _GPTQ | {"desc_act": True},
    "gptq-8-bit": _GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
}


def digest(weight):
    # Adding 0 turns -0.0 into 0.0.
    return hashlib.sha256((weight + 0.0).contiguous().numpy().tobytes()).hexdigest()


def _round(weight, config, order):
    """Rounds to the nearest code, in groups of inputs taken in `order`. Returns the layer, its scales and its zeros."""
    quantizer = import_module("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(config["bits"], perchannel=True, sym=config.get("sym", False))
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    scales = []
    zeros = []
    for inputs in order:
        quantizer.find_params(weight[:, inputs], weight=True)
        linear.weight[:, inputs] = quantizer.quantize(weight[:, inputs])
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return linear.half(), torch.cat(scales, dim=1), torch.cat(zeros, dim=1)


def _pack(weight, config):
    """Returns a matrix's tensors, and the weights that the package makes of them."""
    outputs, inputs = weight.shape
    bits = config["bits"]
    size = inputs if config["group_size"] == -1 else config["group_size"]
    order = torch.randperm(inputs) if config.get("desc_act") else torch.arange(inputs)
    linear, scales, zeros = _round(weight, config, order.split(size))
    if config["quant_method"] == "awq":
        layer = import_module("awq.modules.linear.gemm").WQLinear_GEMM
        packed = layer.from_linear(linear, bits, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        dequantize = import_module("awq.utils.packing_utils").dequantize_gemm
        return packed.state_dict(), dequantize(packed.qweight, packed.qzeros, packed.scales.float(), bits, size).T
    layer = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = layer(bits, size, inputs, outputs, bias=False)
    packed.pack(linear, scales, zeros, (order.argsort() // size).int())
    tensors = packed.state_dict()
    return tensors, packed.float()(torch.eye(inputs)).T


def main(packages):
    for name in ("awq", "awq.modules.linear", "auto_gptq", "auto_gptq.quantization"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(packages.joinpath(*name.split(".")))]
    import_module("transformers.pytorch_utils")
    torch.manual_seed(0)
    for name, config in _CONFIGS.items():
        tensors = {}
        digests = {}
        for module, shape in SHAPES.items():
            stored, weight = _pack(torch.randn(shape) * 1.5 * shape[1] ** -0.5, config)
            tensors |= {f"model.layers.0.{module}.{key}": tensor.contiguous() for key, tensor in stored.items()}
            digests[module] = digest(weight)
        metadata = {"quantization_config": json.dumps(config), "digests": json.dumps(digests)}
        save_file(tensors, Path(__file__).with_name(f"{name}.safetensors"), metadata)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
