"""Every launch setting of our prefill kernel and of the fused layers, picked or not: values, then speed."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from experiments.gpu.target import BLOCK, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, Target, print_agreement
from experiments.harness import print_table
from testbed.kernels.attention.base import AttentionSpec
from testbed.kernels.attention.library import AttentionSetup, Chunk
from testbed.kernels.attention.tma_settings import SETTINGS, PrefillSettings
from testbed.kernels.attention.trial_steps import TrialStep
from testbed.kernels.attention.triton_tma import TritonTma
from testbed.kernels.interface import AttentionWeights, Layers, Matrix

_INTERMEDIATE = 14_336
_RAGGED_STEP = (Chunk(37, 37), Chunk(1, 130), Chunk(300, 2100), Chunk(1000, 1000))


def _setup(target: Target, window: int = 0, kv_dtype: torch.dtype = torch.bfloat16) -> AttentionSetup:
    spec = AttentionSpec(HEADS, KV_HEADS, HEAD_DIM, window)
    return AttentionSetup(spec, torch.bfloat16, kv_dtype, BLOCK, 8192, target.device)


def against_reference(target: Target) -> None:
    if target.is_rehearsal:
        print("Not run: these kernels need a GPU.")
        return
    print_agreement("Kernel", _prefill_checks(target) | _fused_checks(target))


def _prefill_checks(target: Target) -> dict[str, Callable[[], bool | str]]:
    def is_right(setup: AttentionSetup, settings: PrefillSettings) -> bool | str:
        step = TrialStep(setup, _RAGGED_STEP)
        return TritonTma.why_unusable(setup) or step.is_right(TritonTma(setup, settings).prepare_prefill(step.batch))

    setups = {"": _setup(target), ", with a window and FP8 KV": _setup(target, 700, torch.uint8)}
    return {
        f"Prefill, {settings.describe()}{variant}": partial(is_right, setup, settings)
        for settings in SETTINGS
        for variant, setup in setups.items()
    }


def _fused_checks(target: Target) -> dict[str, Callable[[], bool | str]]:
    from testbed.kernels.triton.fused_check import CacheLayout, FusedCheck
    from testbed.real.worker.fusing import product_candidates

    def matrix(outputs: int, inputs: int) -> Matrix:
        """The check reads only its shape."""
        return Matrix(torch.empty(1, outputs, inputs, device="meta"), None, outputs)

    norm = target.random(1, HIDDEN)
    mlp = (matrix(2 * _INTERMEDIATE, HIDDEN), matrix(HIDDEN, _INTERMEDIATE))
    qkv = matrix((HEADS + 2 * KV_HEADS) * HEAD_DIM, HIDDEN)
    check = FusedCheck(
        Layers(norm, norm, *mlp, router=None, windows=(0, 700), eps=1e-5, routing=None),
        AttentionWeights(qkv, None, None, matrix(HIDDEN, HEADS * HEAD_DIM), 1e-5),
        CacheLayout(KV_HEADS, BLOCK, HEAD_DIM, torch.bfloat16),
    )
    candidates = product_candidates(target.device)
    overlaps = any(settings.overlaps for settings in candidates.values())
    checks = {f"Products, {name}": partial(check.products_are_right, 1, own) for name, own in candidates.items()}
    return checks | {"Decode attention in one launch": partial(check.attention_is_right, overlaps)}


def prefill_by_tiles(target: Target) -> None:
    setup = _setup(target)
    reason = TritonTma.why_unusable(setup)
    if reason:
        print(f"triton_tma is not run: {reason}.")
        return
    rows = []
    for seqs, length in ((8, 1024), (1, 8192)):
        step = TrialStep(setup, [Chunk(length, length)] * seqs)
        dense = (target.random(seqs, HEADS, length, HEAD_DIM), *target.random(2, seqs, KV_HEADS, length, HEAD_DIM))
        sdpa_s = target.seconds(partial(scaled_dot_product_attention, *dense, is_causal=True, enable_gqa=True))
        for settings in SETTINGS:
            attend = TritonTma(setup, settings).prepare_prefill(step.batch)
            gain = sdpa_s / target.seconds(partial(step.run, attend))
            rows.append([f"{seqs} x {length:,}", settings.describe(), f"{gain:.2f}"])
    print_table(["Prompts", "Tiles of triton_tma", "Speed over SDPA's, with the copy"], rows)
