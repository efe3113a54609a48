"""Times single kernels: the small ones beside a copy, and the quantised ones beside bfloat16's."""

from collections.abc import Iterator
from functools import partial

import torch

from experiments.gpu.attention_speed import ScatteredStep
from experiments.gpu.target import BLOCK, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, Target
from experiments.harness import print_table
from testbed.kernels.interface import Matrix, Rotation
from testbed.kernels.quantization import CACHE_DTYPES, WEIGHT_DTYPES, concatenate, quantize, to_cache


def of_small_kernels(target: Target) -> None:
    ops = target.ops
    tokens = 8192 // target.shrink**2
    x, residual = target.random(2, tokens, HIDDEN)
    gate_up = target.random(tokens, 7 * HIDDEN)
    qkv = target.random(tokens, HEADS + 2 * KV_HEADS, HEAD_DIM)
    rotation = Rotation(*target.random(2, tokens, HEAD_DIM // 2, dtype=torch.float32))
    slots = torch.randperm(tokens, device=target.device).int()
    caches = target.random(2, tokens // BLOCK, KV_HEADS, BLOCK, HEAD_DIM, dtype=target.dtype)
    # Each kernel's call, and the bytes that it reads and writes.
    kernels = {
        "Add and RMSNorm": (partial(ops.add_rms_norm, x, residual, target.random(HIDDEN), 1e-5), 4 * x.nbytes),
        "SiLU and multiply": (partial(ops.silu_and_multiply, gate_up), gate_up.nbytes * 3 // 2),
        "RoPE and KV write": (partial(ops.rotate_and_store, qkv, rotation, None, *caches, slots), 2 * qkv.nbytes),
    }

    def row(name: str) -> list[str]:
        call, size_bytes = kernels[name]
        bytes_per_s = size_bytes / target.seconds(call)
        return [name, f"{bytes_per_s / 1e9:,.0f}", f"{bytes_per_s / target.copy_bytes_per_s:.0%}"]

    print_table(["Kernel", "GB/s", "Of a copy's rate"], map(row, kernels))


def of_formats(target: Target) -> None:
    print_table(["Format", "Speed over bfloat16's"], _format_rows(target))


def _format_rows(target: Target) -> Iterator[list[str]]:
    ops = target.ops
    hidden = HIDDEN // target.shrink
    # Even in 4 bits it is larger than any cache.
    weight = target.random(14 * hidden, hidden, dtype=target.dtype)
    batches = [target.random(rows, hidden) for rows in (1, 64, 2048 // target.shrink)]

    def products_s(matrix: Matrix) -> dict[int, float]:
        return {len(x): target.seconds(partial(ops.linear, x, matrix), calls=3) for x in batches}

    plain_s = products_s(Matrix(ops.pack(weight), None, len(weight)))
    for name in WEIGHT_DTYPES:
        codes, scales = concatenate([quantize(weight, name)])
        own_s = products_s(Matrix(ops.pack(codes), None, len(weight), scales))
        yield [
            f"{name} weights",
            ", ".join(f"{plain_s[rows] / own_s[rows]:.2f} for a batch of {rows}" for rows in own_s),
        ]

    seqs = 64 // target.shrink
    context = 2048 // target.shrink
    step = ScatteredStep(target, seqs, 1, context, (HEADS, KV_HEADS, HEAD_DIM))
    wide_s = target.seconds(step.own_kernel)
    for name in target.cache_formats:
        caches = to_cache(step.caches, CACHE_DTYPES[name])
        narrow_s = target.seconds(partial(ops.paged_attention, step.query, *caches, step.batch))
        yield [f"{name} KV", f"{wide_s / narrow_s:.2f} at {seqs} decodes over {context:,}"]
