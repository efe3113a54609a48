"""Other ways to multiply by quantised weights than a back end's own, and a back end that uses those chosen."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from testbed.kernels.interface import KernelBackend, Matrix
from testbed.kernels.quantization import round_activations


class Product(NamedTuple):
    """One way to compute `linear`, or for experts `grouped_linear`."""

    run: Callable[..., Tensor]
    quantizes_activations: bool = False


class MatrixKind(NamedTuple):
    """All that decides which product suits a quantised matrix. Every layer's `down`, say, is of one kind."""

    dtype: torch.dtype
    inputs: int
    outputs: int
    # How many scales an output has.
    groups: int
    has_bias: bool
    # 0 for a matrix that is not a stack of experts.
    experts: int

    @classmethod
    def of(cls, matrix: Matrix, inputs: int) -> "MatrixKind":
        """Returns the kind of one layer's matrix."""
        assert matrix.scales is not None
        *stack, groups, _ = matrix.scales.shape
        return cls(matrix.weight.dtype, inputs, matrix.outputs, groups, matrix.bias is not None, sum(stack))


class RowRange(NamedTuple):
    """The numbers of rows for which a product is chosen once."""

    first: int
    # The number at which it is timed.
    typical: int
    # None if it has no end.
    last: int | None

    def describe(self) -> str:
        if self.last is None:
            return f"{self.first:,} rows or more"
        if self.last == 1:
            return "1 row"
        return f"{self.first:,} to {self.last:,} rows"


def own_product(ops: KernelBackend, kind: MatrixKind, quantizes_activations: bool) -> Product:
    """Returns a back end's own product, which widens the weights. Any rounding of activations is in plain torch."""
    run: Callable[..., Tensor] = ops.grouped_linear if kind.experts else ops.linear
    if quantizes_activations:
        return Product(partial(_on_rounded_activations, run), quantizes_activations=True)
    return Product(run)


def _on_rounded_activations(run: Callable[..., Tensor], x: Tensor, matrix: Matrix, *starts: Tensor) -> Tensor:
    return run(round_activations(x, matrix.weight.dtype), matrix, *starts)


class ChosenProducts:
    """A kernel back end whose products with a model's quantised matrices are those chosen for their kind and rows."""

    def __init__(self, ops: KernelBackend, chosen: Mapping[MatrixKind, Mapping[RowRange, Product]]) -> None:
        """Each kind's ranges must be in order, and cover all numbers of rows."""
        self.plain = ops
        self._products = {kind: list(by_range.values()) for kind, by_range in chosen.items()}
        self._last_rows = {kind: [rows.last for rows in by_range if rows.last] for kind, by_range in chosen.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.plain, name)

    def describe(self) -> dict[str, str]:
        """Returns in which products activations are quantised, if in any."""
        uses = [product.quantizes_activations for products in self._products.values() for product in products]
        if not any(uses):
            return {}
        return {"quantized_activations": "in all products" if all(uses) else "in some products"}

    def fuse_layers(self, *_: object) -> None:
        """Returns None, since fused layers would not call the chosen products."""

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._find(x, matrix, self.plain.linear)(x, matrix)

    def grouped_linear(self, x: Tensor, matrices: Matrix, starts: Tensor) -> Tensor:
        return self._find(x, matrices, self.plain.grouped_linear)(x, matrices, starts)

    def _find(self, x: Tensor, matrix: Matrix, default: Callable[..., Tensor]) -> Callable[..., Tensor]:
        rows, inputs = x.shape
        if matrix.scales is None or not rows:
            return default
        kind = MatrixKind.of(matrix, inputs)
        if kind not in self._products:
            return default
        return self._products[kind][bisect_left(self._last_rows[kind], rows)].run
