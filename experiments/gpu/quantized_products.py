"""Every product that the engine may choose for quantised weights, whether or not it would win."""

from collections.abc import Iterator
from functools import partial

import torch

from experiments.gpu.target import HIDDEN, Target, WrongResultError
from experiments.harness import print_table
from testbed.kernels import reference
from testbed.kernels.check import is_close
from testbed.kernels.interface import Matrix
from testbed.kernels.products import MatrixKind, Product, RowRange, own_product
from testbed.kernels.quantization import WEIGHT_DTYPES, concatenate, quantize

_EXPERTS = 8


def against_reference(target: Target) -> None:
    """Leaves out the speeds, which mean nothing while other parts share the GPU."""
    rows = print_table(["Weights", "Rows", "Product", "Agrees"], (row[:-1] for row in _rows(target)))
    if any(agrees == "no" for *_, agrees in rows):
        raise WrongResultError


def beside_bfloat16(target: Target) -> None:
    """Compares each with the reference, and times it beside the same product in bfloat16."""
    rows = print_table(["Weights", "Rows", "Product", "Agrees", "Speed over bfloat16's"], _rows(target))
    if any(agrees == "no" for *_, agrees, _ in rows):
        raise WrongResultError


def _rows(target: Target) -> Iterator[list[str]]:
    inputs = HIDDEN // target.shrink
    # Even in 4 bits it is larger than any cache.
    weight = target.random(14 * inputs // target.shrink, inputs, dtype=torch.bfloat16)
    outputs = len(weight)
    for name in WEIGHT_DTYPES:
        codes, scales = concatenate([quantize(weight, name)])
        yield from _rows_of(target, name, Matrix(codes, None, outputs, scales), Matrix(weight, None, outputs))

    weights = weight.unflatten(0, (_EXPERTS, -1))
    outputs //= _EXPERTS
    for name in WEIGHT_DTYPES:
        codes, scales = zip(*(concatenate([quantize(own, name)]) for own in weights), strict=True)
        matrices = Matrix(torch.stack(codes), None, outputs, torch.stack(scales))
        yield from _rows_of(target, f"{name} experts", matrices, Matrix(weights, None, outputs))


def _rows_of(target: Target, label: str, matrix: Matrix, plain: Matrix) -> Iterator[list[str]]:
    ops = reference if target.is_rehearsal else target.ops
    kind = MatrixKind.of(matrix, plain.weight.shape[-1])
    widening = own_product(ops, kind, quantizes_activations=False)
    for rows, others in _candidates(target, kind).items():
        x = target.random(rows.typical, kind.inputs, dtype=torch.bfloat16)
        starts = []
        if kind.experts:
            starts = [torch.arange(_EXPERTS + 1, dtype=torch.int32, device=x.device) * len(x) // _EXPERTS]
        plain_s = target.seconds(partial(widening.run, x, plain, *starts), 3)
        for name, product in ({"widening": widening} | others).items():
            run = partial(product.run, x, matrix, *starts)
            expected = own_product(reference, kind, product.quantizes_activations).run(x.float(), matrix, *starts)
            try:
                agrees = "yes" if is_close(run(), expected, x.dtype) else "no"
                speed = f"{plain_s / target.seconds(run, 3):.2f}"
            # The engine would pass it over.
            except Exception as error:
                agrees = f"not run: {error!r:.200}"
                speed = ""
            yield [label, f"{len(x):,}", name, agrees, speed]


def _candidates(target: Target, kind: MatrixKind) -> dict[RowRange, dict[str, Product]]:
    if target.is_rehearsal:
        return {RowRange(first=1, typical=_EXPERTS, last=None): {}}
    from testbed.kernels.triton.product_candidates import candidates

    return candidates(kind, torch.cuda.get_device_capability(target.device))
