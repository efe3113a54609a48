"""Compares each library's attention with the reference, whether or not an engine here would pick it."""

from functools import partial
from pkgutil import resolve_name

import torch

from experiments.gpu.target import BLOCK, HEAD_DIM, HEADS, KV_HEADS, Target, print_agreement
from testbed.kernels.attention.base import AttentionSpec
from testbed.kernels.attention.library import AttentionSetup
from testbed.kernels.attention.registry import ATTENTION_LIBRARIES, create_attention_backend
from testbed.kernels.attention.selection import select_routes
from testbed.kernels.quantization import CACHE_DTYPES

_MAX_MODEL_LEN = 16_384
# Each has a window, and the type of the cache.
_CASES = {
    "plain": (0, torch.bfloat16),
    "a window of 4,096": (4096, torch.bfloat16),
    "FP8 KV": (0, CACHE_DTYPES["fp8"]),
}


def against_reference(target: Target) -> None:
    checks = {
        f"{name}, {case}": partial(_agrees, target, name, window, kv_dtype)
        for name in ATTENTION_LIBRARIES
        for case, (window, kv_dtype) in _CASES.items()
    }
    print_agreement("Attention library", checks)


def _agrees(target: Target, name: str, window: int, kv_dtype: torch.dtype) -> bool | str:
    """Names the library as `--attention-backend` would, which raises if it differs."""
    if target.is_rehearsal:
        return "it needs a GPU"
    spec = AttentionSpec(HEADS, KV_HEADS, HEAD_DIM, window)
    setup = AttentionSetup(spec, torch.bfloat16, kv_dtype, BLOCK, _MAX_MODEL_LEN, target.device)
    reason = resolve_name(ATTENTION_LIBRARIES[name]).why_unusable(setup)
    if reason:
        return reason
    select_routes(setup, target.ops.NAME, create_attention_backend(target.ops.NAME, spec).prepare_own, name)
    return True
