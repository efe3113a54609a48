"""Checks of a back end on quantised weights and on an FP8 cache, which can run in another process."""

import torch

from testbed.kernels.backends import select_backend
from testbed.kernels.interface import AttentionBatch, Matrix, Rotation
from testbed.kernels.quantization import CACHE_FLOATS, Quantized, concatenate, pack_int4
from tests.kernels.cases import TOLERANCE, assert_close, make_inputs, random

# Rows, outputs, inputs and the group: every size of tile, part of a panel, and several blocks of rows.
GROUPED_SHAPES = [
    *((rows, 70, 64, 32 if rows % 3 else None) for rows in range(1, 14)),
    *((rows, 64 * panels - 3, 96, 32) for rows in (1, 2) for panels in range(2, 7)),
    (1, 1, 8, None),
    (130, 40, 4096, 128),
]


def quantized_matrix(backend, name, outputs, inputs, group, dtype, device="cpu"):
    """Every code is as likely as any other. Also gives the weights that they stand for, in float64."""
    generator, group = torch.Generator().manual_seed(outputs), group or inputs
    reach = 8 if name == "w4a16" else 128
    steps = codes = torch.randint(-reach, reach, (outputs, inputs), generator=generator, dtype=torch.int8)
    if name == "fp8":
        steps = codes.view(torch.float8_e4m3fn).float().nan_to_num()
        codes = steps.to(torch.float8_e4m3fn).view(torch.uint8)
    elif name == "w4a16":
        codes = pack_int4(steps)
    scales = (random(outputs, inputs // group) / reach).to(dtype)
    codes, by_group = concatenate([Quantized(codes.to(device), scales.to(device))])
    return Matrix(backend.pack(codes), None, outputs, by_group), steps * scales.double().repeat_interleave(group, 1)


def check_quantized_products(backend_name, name, dtype, shapes, device="cpu"):
    backend = select_backend(torch.device(device), backend_name)
    wide = backend.activation_dtype(dtype)
    for rows, outputs, inputs, group in shapes:
        matrix, weights = quantized_matrix(backend, name, outputs, inputs, group, dtype, device)
        x, bias = random(rows, inputs, dtype=dtype), random(outputs, dtype=wide)
        biased = rows % 2
        actual = backend.linear(x.to(device, wide), matrix._replace(bias=bias.to(device) if biased else None))
        exact, tolerance = x.double() @ weights.T + biased * bias, TOLERANCE[wide]
        torch.testing.assert_close(actual.cpu().double(), exact, atol=tolerance * inputs**0.5, rtol=tolerance)
        if name == "int8" and not group:
            ids = torch.tensor([outputs - 1, 0, outputs // 2], dtype=torch.int32)
            torch.testing.assert_close(backend.embed(ids.to(device), matrix).cpu(), weights[ids].to(wide))


def check_fp8_cache(backend_name, kv_dtype, dtype, cases, device="cpu"):
    backend, reference = (select_backend(torch.device(device), name) for name in (backend_name, "reference"))
    for case in cases:
        inputs = make_inputs(case, dtype, device)
        assert_close(inputs.attend(backend, kv_dtype), inputs.attend(reference, kv_dtype), case)

    # One token, whose head holds every finite value, the ties between them and their neighbours, and what is too large.
    wide, fp8 = backend.activation_dtype(dtype), CACHE_FLOATS[kv_dtype]
    every = torch.arange(256).to(torch.uint8).view(fp8).float().nan_to_num(0, 0, 0).sort().values
    ties = ((every + every.roll(1)) / 2).to(wide)
    for head in (every, ties, ties.nextafter(every.to(wide)), ties.nextafter(every.roll(1).to(wide)), every * 1.14):
        head = head.to(device, wide)
        caches, zero = torch.zeros(2, 1, 1, 1, 256, dtype=kv_dtype, device=device), torch.zeros(1, device=device).int()
        still = Rotation(torch.ones(1, 128, device=device), torch.zeros(1, 128, device=device))
        query = backend.rotate_and_store(torch.stack([head * 0, head, head])[None], still, None, *caches, zero)
        read = backend.paged_attention(
            query, *caches, AttentionBatch(torch.cat([zero, zero + 1]), zero + 1, zero[None], zero, zero, 1, 1)
        )
        expected = head.float().clamp(every[0].item(), every[-1].item()).to(fp8).float()
        assert torch.equal(caches.view(fp8).float().view(2, 256), expected.expand(2, 256))
        assert torch.equal(read.flatten().float(), expected)
