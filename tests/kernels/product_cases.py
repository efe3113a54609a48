"""Checks of the products that may replace the widening kernel, which can run in another process."""

import torch

from testbed.kernels.interface import Matrix
from testbed.kernels.products import MatrixKind
from testbed.kernels.quantization import quantize_activations, round_activations
from tests.kernels.cases import random
from tests.kernels.quantized_cases import quantized_matrix

HOPPER = (9, 0)


def check_candidates(name, outputs, inputs, group, range_index, rows, device):
    """Holds every candidate of one range to the exact product in float64. Returns their names."""
    from testbed.kernels import triton as backend
    from testbed.kernels.triton.product_candidates import candidates

    matrix, weights = quantized_matrix(backend, name, outputs, inputs, group, torch.float16, device)
    bias = random(outputs, dtype=torch.float16)
    has_bias = rows % 2
    matrix = matrix._replace(bias=bias.to(device) if has_bias else None)
    x = random(rows, inputs, dtype=torch.float16)
    capability = torch.cuda.get_device_capability() if device == "cuda" else HOPPER
    products = list(candidates(MatrixKind.of(matrix, inputs), capability).values())[range_index]
    for product in products.values():
        taken = round_activations(x.float(), matrix.weight.dtype) if product.quantizes_activations else x
        assert_rows_close(product.run(x.to(device), matrix), taken.double() @ weights.T + has_bias * bias, device)
    return list(products)


def check_expert_products(name, inputs, group, bounds, device):
    """The same for the back end's own product of experts, and its candidates. Rows outside `bounds` give zeros."""
    from testbed.kernels import triton as backend
    from testbed.kernels.products import own_product
    from testbed.kernels.triton.product_candidates import candidates

    experts = len(bounds) - 1
    outputs = 32
    whole, weights = quantized_matrix(backend, name, experts * outputs, inputs, group, torch.float16, device)
    scales = torch.stack(whole.scales.split(outputs, dim=1))
    matrices = Matrix(whole.weight.unflatten(0, (experts, outputs)), None, outputs, scales)
    x = random(bounds[-1] + 2, inputs, dtype=torch.float16)
    kind = MatrixKind.of(matrices, inputs)
    capability = torch.cuda.get_device_capability() if device == "cuda" else HOPPER
    others = next(iter(candidates(kind, capability).values()))
    for product in (own_product(backend, kind, False), *others.values()):
        taken = round_activations(x.float(), kind.dtype) if product.quantizes_activations else x
        exact = torch.zeros(len(x), outputs, dtype=torch.float64)
        for expert, own in enumerate(weights.split(outputs)):
            rows = slice(bounds[expert], bounds[expert + 1])
            exact[rows] = taken[rows].double() @ own.T
        assert_rows_close(product.run(x.to(device), matrices, torch.tensor(bounds, device=device)), exact, device)


def assert_rows_close(actual, exact, device):
    # A GPU sums FP8 products in fewer digits.
    tolerance = 1e-2 if device == "cuda" else 1e-3
    assert ((actual.cpu() - exact).norm(dim=1) <= tolerance * exact.norm(dim=1)).all()


def check_quantizer(dtype, device):
    """Rows of zeros, of the least and the largest numbers, and of ties between codes."""
    from testbed.kernels.triton.w8a8 import quantize_rows

    ties = torch.arange(-254, 255) / 2 if dtype == torch.int8 else torch.arange(-254, 255).clamp(-224, 224) * 2.0
    noise = random(509)
    x = torch.stack([ties, noise, noise * 0, noise * 1e-7, (noise * 1e5).clamp(-65504, 65504)]).half()
    codes, scales = quantize_rows(x.to(device), dtype)
    expected = quantize_activations(x, dtype)
    assert torch.equal(codes.view(dtype).cpu(), expected.codes)
    assert torch.equal(scales.cpu(), expected.scales)
