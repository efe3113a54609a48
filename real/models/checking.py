"""A short check, at start-up on a GPU, that the kernels agree with the reference at this model's sizes."""

import torch

from testbed.errors import InputError
from testbed.kernels.check import grouped_product_is_wrong, product_is_wrong, wrong_dense_kernels
from testbed.kernels.products import ChosenProducts
from testbed.real.models.decoder import Model
from testbed.real.models.products import quantized_matrices

_HINT = "Pass --attention-backend reference to do without them."
# They end within a tile.
_EXPERT_OUTPUTS = 208


def check_kernels(model: Model, block_size: int, device_name: str) -> None:
    """Runs each kernel beside the reference. Raises `InputError` if one cannot run, or differs."""
    config = model.config
    like = torch.empty(0, dtype=model.dtype, device=model.device)
    try:
        wrong = wrong_dense_kernels(model.ops, like, config.hidden_size, config.intermediate_size)
        for attention, layers in config.attention_groups.items():
            window = max(config.windows[layer] for layer in layers)
            wrong += attention.wrong_kernels(model.ops, like, model.kv_dtype, block_size, window)
        wrong += _wrong_products(model, like)
    # Triton fails with the errors of whichever tool it lacks.
    except Exception as error:
        raise InputError(f"The Triton kernels cannot run on this {device_name}: {error} {_HINT}") from error
    if wrong:
        raise InputError(f"On this {device_name}, {' and '.join(wrong)} differ from the reference. {_HINT}")


def _wrong_products(model: Model, like: torch.Tensor) -> list[str]:
    """Checks the products of experts and of quantised weights, and returns the names of those that differ."""
    config = model.config
    name = model.quantization
    # Those that were chosen in their place have had their own trials.
    ops = model.ops.plain if isinstance(model.ops, ChosenProducts) else model.ops
    if not name:
        if config.experts and grouped_product_is_wrong(ops, like, config.hidden_size, config.intermediate_size):
            return ["the experts' products"]
        return []
    # The number of outputs does not decide which kernel runs.
    for kind in {kind._replace(outputs=0) for kind in quantized_matrices(config, model.weights)}:
        group_size = kind.inputs // kind.groups
        if kind.experts:
            is_wrong = grouped_product_is_wrong(ops, like, kind.inputs, _EXPERT_OUTPUTS, name, group_size)
        else:
            is_wrong = product_is_wrong(ops, like, name, kind.inputs, group_size, kind.has_bias)
        if is_wrong:
            return [f"the products with {name} weights"]
    return []
