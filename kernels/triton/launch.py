"""Launches Triton kernels."""

from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
    """Launches a kernel on the device of its `first` argument."""
    # Triton launches on the current GPU, wherever the tensors are, and warns that its default for fusion will change.
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, enable_fp_fusion=True, **options)


@triton.jit
def wait_for_previous_kernel(OVERLAPS: tl.constexpr) -> None:
    """Lets the next kernel start, and waits until the one before has ended and its writes can be seen.

    With `OVERLAPS`, which needs Hopper or later, the kernel is launched with `launch_pdl`. Each of its programs must
    then call this before it writes anything, or reads what another kernel writes.
    """
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()
