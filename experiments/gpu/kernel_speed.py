"""Times single kernels, beside the card's measured ceilings and beside bfloat16."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from experiments.gpu.target import BLOCK, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, Target, WrongResultError, verdict
from experiments.harness import print_table
from testbed.kernels.check import product_is_wrong, wrong_attention_kernels
from testbed.kernels.interface import AttentionBatch, Matrix, Rotation
from testbed.kernels.quantization import CACHE_DTYPES, WEIGHT_DTYPES, concatenate, quantize, to_cache


def _scattered(target: Target, seqs: int, new: int, context: int) -> tuple[torch.Tensor, AttentionBatch]:
    ints = partial(torch.arange, dtype=torch.int32, device=target.device)
    caches = target.random(2, blocks := seqs * context // BLOCK, KV_HEADS, BLOCK, HEAD_DIM, dtype=torch.bfloat16)
    tables = torch.randperm(blocks, device=target.device).int().view(seqs, -1)
    batch = AttentionBatch(
        ints(seqs + 1) * new, ints(seqs) * 0 + context, tables, ints(seqs), ints(seqs * new), new, context
    )
    return caches, batch


def _attention(target: Target, seqs: int, new: int, context: int) -> tuple[float, float]:
    """Returns our seconds over scattered blocks, and those of torch's SDPA over contiguous keys."""
    caches, batch = _scattered(target, seqs, new, context)
    ours = target.seconds(
        partial(target.ops.paged_attention, target.random(seqs * new, HEADS, HEAD_DIM), *caches, batch)
    )
    dense = (
        target.random(seqs, HEADS, new, HEAD_DIM, dtype=torch.bfloat16),
        *caches.view(2, seqs, KV_HEADS, context, HEAD_DIM),
    )
    return ours, target.seconds(partial(scaled_dot_product_attention, *dense, is_causal=new > 1, enable_gqa=True), 2)


def beside_ceilings(target: Target) -> None:
    size = 8192 // target.shrink
    bandwidth = target.copy_bytes_per_s
    square = Matrix(target.ops.pack(target.random(size, size, dtype=torch.bfloat16)), None, size)
    arithmetic = 2 * size**3 / target.seconds(partial(target.ops.linear, target.random(size, size), square))
    print(
        f"Measured ceilings: a copy moves {bandwidth / 1e9:,.0f} GB/s, "
        f"and a product does {arithmetic / 1e12:,.3g} TFLOP/s."
    )
    print_table(["Kernel", "Rate", "Of the ceiling", "Speed over SDPA's"], _kernel_rates(target, bandwidth, arithmetic))


def _kernel_rates(target: Target, bandwidth: float, arithmetic: float) -> Iterator[list[str]]:
    tokens = 8192 // target.shrink

    def moved(name: str, size_bytes: int, kernel_s: float, sdpa_s: float | None = None, aim: float = 0) -> list[str]:
        share = size_bytes / kernel_s / bandwidth
        beside = f" (aim {aim:.0%}: {verdict(share >= aim)})" if aim else ""
        gain = f"{sdpa_s / kernel_s:.2f}" if sdpa_s else ""
        return [name, f"{size_bytes / kernel_s / 1e9:,.0f} GB/s", f"{share:.0%}{beside}", gain]

    # Each reads more than any cache holds.
    for seqs, context in (
        (1, 131_072 // target.shrink),
        (8, 8192 // target.shrink),
        (64, 2048 // target.shrink),
        (256, 1024 // target.shrink),
    ):
        yield moved(
            f"Decode attention, {seqs} x {context:,}",
            4 * seqs * context * KV_HEADS * HEAD_DIM,
            *_attention(target, seqs, 1, context),
            0.8,
        )
    for seqs, length in ((8, 1024 // target.shrink), (1, 8192 // target.shrink)):
        flops = 2 * seqs * length**2 * HEADS * HEAD_DIM
        (kernel_s, sdpa_s) = _attention(target, seqs, length, length)
        yield [
            f"Prefill attention, {seqs} x {length:,}",
            f"{flops / kernel_s / 1e12:,.3g} TFLOP/s",
            f"{flops / kernel_s / arithmetic:.0%}",
            f"{sdpa_s / kernel_s:.2f}",
        ]
    (x, residual) = target.random(2, tokens, HIDDEN)
    gate_up = target.random(tokens, 7 * HIDDEN)
    qkv = target.random(tokens, HEADS + 2 * KV_HEADS, HEAD_DIM)
    yield moved(
        "Add and RMSNorm",
        4 * x.nbytes,
        target.seconds(partial(target.ops.add_rms_norm, x, residual, target.random(HIDDEN), 1e-5)),
    )
    yield moved(
        "SiLU and multiply", gate_up.nbytes * 3 // 2, target.seconds(partial(target.ops.silu_and_multiply, gate_up))
    )
    turn = Rotation(*target.random(2, tokens, HEAD_DIM // 2, dtype=torch.float32))
    slots = torch.randperm(tokens, device=target.device).int()
    caches = target.random(2, tokens // BLOCK, KV_HEADS, BLOCK, HEAD_DIM, dtype=torch.bfloat16)
    rotation_s = target.seconds(partial(target.ops.rotate_and_store, qkv, turn, None, *caches, slots))
    yield moved("RoPE and KV write", 2 * qkv.nbytes, rotation_s)


def formats(target: Target) -> None:
    rows = print_table(["Format", "Agrees with the reference", "Speed over bfloat16's"], _formats(target))
    if any(agrees == "no" for _, agrees, _ in rows):
        raise WrongResultError


def _formats(target: Target) -> Iterator[list[str]]:
    like = target.random(1, dtype=torch.bfloat16)

    def row(name: str, wrong: object, gains: dict[str, float]) -> list[str]:
        return [name, "no" if wrong else "yes", ", ".join(f"{gain:.2f} at {size}" for size, gain in gains.items())]

    # Even in 4 bits it is larger than any cache.
    weight = target.random(14 * HIDDEN // target.shrink, HIDDEN, dtype=torch.bfloat16)
    batches = {f"{count} rows": target.random(count, HIDDEN) for count in (1, 64, 2048 // target.shrink)}

    def product_s(matrix: Matrix) -> dict[str, float]:
        return {size: target.seconds(partial(target.ops.linear, x, matrix), 3) for size, x in batches.items()}

    plain_s = product_s(Matrix(target.ops.pack(weight), None, len(weight)))
    for name in WEIGHT_DTYPES:
        codes, scales = concatenate([quantize(weight, name)])
        own_s = product_s(Matrix(target.ops.pack(codes), None, len(weight), scales))
        wrong = product_is_wrong(target.ops, like, name, HIDDEN, HIDDEN // len(scales), False)
        yield row(f"{name} weights", wrong, {size: plain_s[size] / own_s[size] for size in batches})
    caches, batch = _scattered(target, 64, 1, context := 2048 // target.shrink)
    attend = partial(target.ops.paged_attention, target.random(64, HEADS, HEAD_DIM))
    wide_s = target.seconds(partial(attend, *caches, batch))
    for name in ("fp8_e4m3", "fp8_e5m2"):
        narrow_s = target.seconds(partial(attend, *to_cache(caches, CACHE_DTYPES[name]), batch))
        wrong = wrong_attention_kernels(
            target.ops, like, (HEADS, KV_HEADS, HEAD_DIM), BLOCK, 0, False, CACHE_DTYPES[name]
        )
        yield row(f"{name} KV", wrong, {f"64 decodes over {context:,}": wide_s / narrow_s})
