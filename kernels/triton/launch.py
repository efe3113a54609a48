"""Launches Triton kernels."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
    """Launches a kernel on the device of its `first` argument."""
    # Triton launches on the current GPU, wherever the tensors are, and warns that its default for fusion will change.
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, enable_fp_fusion=True, **options)
