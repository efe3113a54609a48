"""The norm before each attention, MLP and LM head: RMSNorm, or LayerNorm in a model whose norms have biases."""

from torch import Tensor
from torch.nn import functional

from testbed.kernels.interface import KernelBackend


def add_norm(
    ops: KernelBackend, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    """Adds `x` to `residual` in place, and returns the norm of that: LayerNorm if it has a bias, or else RMSNorm."""
    if bias is None:
        return ops.add_rms_norm(x, residual, weight, eps)
    return functional.layer_norm(residual.add_(x), weight.shape, weight, bias, eps)
