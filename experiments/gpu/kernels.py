"""Compares the kernels with the reference."""

import torch

from experiments.gpu.target import HIDDEN, Target, WrongResultError
from experiments.harness import print_table
from testbed.kernels.check import wrong_attention_kernels, wrong_dense_kernels
from testbed.real.worker.device import Device


def against_reference(target: Target) -> None:
    print(f"{Device.named(target.device_name).name}, torch {torch.__version__}")
    # The type, the heads, the block size, the window, and whether heads are normed.
    shapes = [
        (torch.bfloat16, (32, 8, 128), 16, 0, False),
        (torch.bfloat16, (9, 3, 64), 16, 0, False),
        (torch.bfloat16, (8, 2, 256), 64, 100, True),
        (torch.float16, (28, 4, 128), 16, 40, False),
        (torch.float32, (4, 4, 80), 5, 0, True),
    ]
    wrong = (
        wrong_dense_kernels(target.ops, target.random(1, dtype=dtype), HIDDEN, HIDDEN)
        + wrong_attention_kernels(target.ops, target.random(1, dtype=dtype), *sizes)
        for dtype, *sizes in shapes
    )
    rows = print_table(
        ["Type", "Heads", "Block", "Window", "Head norms", "Kernels that differ from the reference"],
        ([*shape, ", ".join(names) or "none"] for shape, names in zip(shapes, wrong, strict=True)),
    )
    if any(row[-1] != "none" for row in rows):
        raise WrongResultError
