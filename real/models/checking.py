"""A short check, at start-up on a GPU, that the kernels agree with the reference at this model's sizes."""

import torch

from testbed.errors import InputError
from testbed.kernels.check import grouped_product_is_wrong, product_is_wrong, wrong_kernels
from testbed.real.models.decoder import Model


def check_kernels(model: Model, block_size: int, device_name: str) -> None:
    """Raises `InputError`."""
    config = model.config
    heads = config.num_heads, config.num_kv_heads, config.head_dim
    sizes = config.hidden_size, heads, block_size, max(config.windows), config.head_norms, model.kv_dtype
    mend = "Pass --attention-backend reference to do without them."
    like = torch.empty(0, dtype=model.dtype, device=model.device)
    try:
        wrong = wrong_kernels(model.ops, like, *sizes, config.intermediate_size) + _wrong_products(model, like)
    # Triton fails with the errors of whichever tool it lacks.
    except Exception as error:
        raise InputError(f"The Triton kernels cannot run on this {device_name}: {error} {mend}") from error
    if wrong:
        raise InputError(f"On this {device_name}, {' and '.join(wrong)} differ from the reference. {mend}")


def _wrong_products(model: Model, like: torch.Tensor) -> list[str]:
    config, layer, name = model.config, model.layers[0], model.quantization
    if config.experts:
        is_off = grouped_product_is_wrong(model.ops, like, config.hidden_size, config.intermediate_size)
        return ["the experts' products"] * is_off
    widths = config.hidden_size, config.num_heads * config.head_dim, config.hidden_size, config.intermediate_size
    shapes = {
        (inputs, inputs // len(matrix.scales), matrix.bias is not None)
        for inputs, matrix in zip(widths, (layer.qkv, layer.out, layer.gate_up, layer.down), strict=True)
        if matrix.scales is not None
    }
    is_wrong = name and any(product_is_wrong(model.ops, like, name, *own) for own in shapes)
    return [f"the products with {name} weights"] if is_wrong else []
