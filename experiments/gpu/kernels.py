"""Compares the kernels with the reference."""

from functools import partial

import torch

from experiments.gpu.target import BLOCK, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, Target, WrongResultError, print_agreement
from experiments.harness import print_table
from testbed.kernels.check import product_is_wrong, wrong_attention_kernels, wrong_dense_kernels
from testbed.kernels.quantization import CACHE_DTYPES, WEIGHT_DTYPES

# The type, the heads, the block size, the window, and whether heads are normed.
_SHAPES = [
    (torch.bfloat16, (32, 8, 128), 16, 0, False),
    (torch.bfloat16, (9, 3, 64), 16, 0, False),
    (torch.bfloat16, (8, 2, 256), 64, 100, True),
    (torch.float16, (28, 4, 128), 16, 40, False),
    (torch.float32, (4, 4, 80), 5, 0, True),
]


def against_reference(target: Target) -> None:
    hidden = HIDDEN // target.shrink

    def row(dtype: torch.dtype, *sizes: object) -> list[object]:
        like = target.random(1, dtype=dtype)
        wrong = wrong_dense_kernels(target.ops, like, hidden, hidden)
        wrong += wrong_attention_kernels(target.ops, like, *sizes)
        return [dtype, *sizes, ", ".join(wrong) or "none"]

    shapes = [shape for shape in _SHAPES if shape[0] == target.dtype or not target.is_rehearsal]
    headers = ["Type", "Heads", "Block", "Window", "Head norms", "Kernels that differ from the reference"]
    rows = print_table(headers, (row(*shape) for shape in shapes))
    if any(row[-1] != "none" for row in rows):
        raise WrongResultError


def formats_against_reference(target: Target) -> None:
    like = target.random(1, dtype=target.dtype)
    hidden = HIDDEN // target.shrink

    def product_agrees(name: str, has_groups: bool = False) -> bool:
        group_size = 128 if has_groups or name == "w4a16" else hidden
        return not product_is_wrong(target.ops, like, name, hidden, group_size, False)

    def cache_agrees(name: str) -> bool:
        heads = HEADS, KV_HEADS, HEAD_DIM
        return not wrong_attention_kernels(target.ops, like, heads, BLOCK, 0, False, CACHE_DTYPES[name])

    checks = {f"{name} weights": partial(product_agrees, name) for name in WEIGHT_DTYPES}
    # AWQ's weights and FP8 by block are held so.
    checks |= {f"{name} weights in groups": partial(product_agrees, name, True) for name in ("int8", "fp8")}
    checks |= {f"{name} KV": partial(cache_agrees, name) for name in target.cache_formats}
    print_agreement("Format", checks)
