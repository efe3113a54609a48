"""A short check, at start-up on a GPU, that the kernels agree with the reference at this model's sizes."""

from testbed.errors import InputError
from testbed.kernels.check import wrong_kernels
from testbed.real.models.decoder import Model


def check_kernels(model: Model, block_size: int, device_name: str) -> None:
    """Raises `InputError`."""
    config = model.config
    heads = config.num_heads, config.num_kv_heads, config.head_dim
    sizes = config.hidden_size, heads, block_size, max(config.windows), config.head_norms
    mend = "Pass --attention-backend reference to do without them."
    try:
        wrong = wrong_kernels(model.ops, model.weights.head.weight, *sizes)
    # Triton fails with the errors of whichever tool it lacks.
    except Exception as error:
        raise InputError(f"The Triton kernels cannot run on this {device_name}: {error} {mend}") from error
    if wrong:
        raise InputError(f"On this {device_name}, {' and '.join(wrong)} differ from the reference. {mend}")
