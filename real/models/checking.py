"""A short check, at start-up on a GPU, that the kernels agree with the reference at this model's sizes."""

import torch

from testbed.errors import InputError
from testbed.kernels.check import grouped_product_is_wrong, product_is_wrong, wrong_kernels
from testbed.real.models.decoder import Model


def check_kernels(model: Model, block_size: int, device_name: str) -> None:
    """Raises `InputError`."""
    config = model.config
    heads = config.num_heads, config.num_kv_heads, config.head_dim
    sizes = config.hidden_size, heads, block_size, max(config.windows), config.head_norms
    mend = "Pass --attention-backend reference to do without them."
    like = torch.empty(0, dtype=model.dtype, device=model.device)
    try:
        wrong = wrong_kernels(model.ops, like, *sizes, model.kv_dtype) + _wrong_products(model, like)
    # Triton fails with the errors of whichever tool it lacks.
    except Exception as error:
        raise InputError(f"The Triton kernels cannot run on this {device_name}: {error} {mend}") from error
    if wrong:
        raise InputError(f"On this {device_name}, {' and '.join(wrong)} differ from the reference. {mend}")


def _wrong_products(model: Model, like: torch.Tensor) -> list[str]:
    config, layer, name = model.config, model.layers[0], model.quantization
    matrices = [(config.hidden_size, layer.qkv), (config.num_heads * config.head_dim, layer.out)]
    if not config.experts:
        matrices += (config.hidden_size, layer.gate_up), (config.intermediate_size, layer.down)
    shapes = {
        (inputs, inputs // (1 if matrix.scales is None else len(matrix.scales)), matrix.bias is not None)
        for inputs, matrix in matrices
    }
    wrong = []
    if any(product_is_wrong(model.ops, like, name, *own) for own in shapes):
        wrong.append(f"the products with {name} weights" if name else "the products")
    if config.experts and grouped_product_is_wrong(model.ops, like, config.hidden_size, config.intermediate_size):
        wrong.append("the experts' products")
    return wrong
