"""What all launches share. Every kernel takes `ARCH`, and calls `await_earlier` before it reads or writes anything.

On Hopper a kernel starts while the one before it still runs, to close the gap between them.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import current_target

# The only kind of GPU on which the settings have been timed.
HOPPER = tl.constexpr(90)
PDL = True


@cache
def architecture(device: torch.device) -> int:
    """The number in `sm_90`. It is 0 under the interpreter, and for a GPU that is not NVIDIA's."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        target = None if triton.knobs.runtime.interpret else current_target()
    return target.arch if target and target.backend == "cuda" else 0


@triton.jit
def admit_next(ARCH: tl.constexpr) -> None:
    """The next kernel may start once every program has come here."""
    if ARCH == HOPPER:
        gdc_launch_dependents()


@triton.jit
def await_earlier(ARCH: tl.constexpr) -> None:
    """Until all earlier kernels have ended."""
    if ARCH == HOPPER:
        gdc_wait()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **options: Any) -> None:
    if (arch := architecture(first.device)) == HOPPER.value:
        options["launch_pdl"] = PDL
    # Triton launches on the current GPU, wherever the tensors are, and warns that its default for fusion will change.
    with torch.cuda.device_of(first):
        kernel[grid](first, *arguments, ARCH=arch, enable_fp_fusion=True, **options)
