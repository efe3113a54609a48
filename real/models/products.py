"""Chooses at start-up how to multiply by each kind of quantised matrix, for each range of rows."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple, cast

import torch
from torch import Tensor

from testbed.config.settings import Settings
from testbed.kernels import reference
from testbed.kernels.check import is_close
from testbed.kernels.choosing import choose
from testbed.kernels.interface import KernelBackend, Matrix
from testbed.kernels.products import ChosenProducts, MatrixKind, Product, RowRange, own_product
from testbed.kernels.timing import Work
from testbed.real.models.config import ModelConfig
from testbed.real.models.quantizing import activation_rule
from testbed.real.models.weights import Weights

# Gives a kind of matrix's ranges of rows, in order, and for each the products that may replace the back end's own.
Offer = Callable[[MatrixKind], Mapping[RowRange, Mapping[str, Product]]]

_ALL_ROWS = RowRange(first=1, typical=1, last=None)
# A trial goes through layers until it has read this much, so that it finds no weights in the L2 cache.
_TRIAL_BYTES = 256 * 2**20
# Up to this many rows a product mostly waits for its weights, so 8-bit arithmetic would cost quality and gain little.
_MAX_WIDENED_ROWS = 128
# With fewer weights, the host takes longer to launch the quantising kernel than 8-bit arithmetic saves.
_MIN_W8A8_WEIGHTS = 2**23


class QuantizedMatrices(NamedTuple):
    """A model's matrices of one kind."""

    # As the first layer that has one calls it, such as "qkv".
    name: str
    by_layer: list[Matrix]


def quantized_matrices(config: ModelConfig, weights: Weights) -> dict[MatrixKind, QuantizedMatrices]:
    """Returns the layers' quantised matrices, by kind."""
    stacks = []
    for attention, own in zip(config.attention_groups, weights.attention, strict=True):
        stacks += [(name, getattr(own, name), fused.inputs) for name, fused in attention.matrices().items()]
    for group, layers in zip(config.mlp_groups, weights.by_mlp_group, strict=True):
        stacks.append(("gate_up", layers.gate_up, config.hidden_size))
        stacks.append(("down", layers.down, group.intermediate_size))
        if group.experts and group.experts.shared_size:
            stacks.append(("shared_gate_up", layers.shared_gate_up, config.hidden_size))
            stacks.append(("shared_down", layers.shared_down, group.experts.shared_size))
    found: dict[MatrixKind, QuantizedMatrices] = {}
    for name, stack, inputs in stacks:
        if stack.scales is not None:
            by_layer = [stack.of_layer(layer) for layer in range(len(stack.weight))]
            found.setdefault(MatrixKind.of(by_layer[0], inputs), QuantizedMatrices(name, by_layer))
    return found


def choose_products(
    settings: Settings, config: ModelConfig, weights: Weights, ops: KernelBackend, offer: Offer | None = None
) -> KernelBackend:
    """Returns `ops` with the products that trials chose for these weights. By default `offer` is the device's.

    Whether activations are quantised changes a model's quality, so W8A8 never races the other new products. Without a
    flag it is offered only for large products, where it has only to beat the back end's own.
    """
    scales = weights.layers.down.scales
    if scales is None:
        return ops
    offer = offer or _offer_for(ops, scales)
    rule = activation_rule(settings, config)
    if not (offer or rule):
        return ops

    chosen: dict[MatrixKind, dict[RowRange, Product]] = defaultdict(dict)
    for kind, matrices in quantized_matrices(config, weights).items():
        default = own_product(ops, kind, quantizes_activations=bool(rule))
        if not offer:
            chosen[kind][_ALL_ROWS] = default
            continue
        for rows, others in offer(kind).items():
            has_w8a8 = any(other.quantizes_activations for other in others.values())
            adds_w8a8 = rule is None and has_w8a8 and _is_large(kind, rows)
            is_w8a8 = bool(rule) or adds_w8a8
            candidates = {"widening of rounded activations" if rule else "widening": default}
            candidates |= {name: other for name, other in others.items() if other.quantizes_activations == is_w8a8}
            # Steps with the most rows run without graphs.
            runs_in_graph = rows.last is not None and not settings.enforce_eager
            # A graph leaves out the host's time, whose noise must not decide the quality.
            picked = _Trial(kind, matrices, rows).pick(candidates, in_graph=runs_in_graph or adds_w8a8)
            chosen[kind][rows] = candidates[picked]
    return cast(KernelBackend, ChosenProducts(ops, chosen))


def _is_large(kind: MatrixKind, rows: RowRange) -> bool:
    """Returns whether the products of this range wait for arithmetic, which is twice as fast in 8 bits."""
    if kind.experts:
        return rows.last is None and kind.experts * kind.inputs * kind.outputs >= _MIN_W8A8_WEIGHTS
    return rows.first > _MAX_WIDENED_ROWS and kind.inputs * kind.outputs >= _MIN_W8A8_WEIGHTS


def _offer_for(ops: KernelBackend, scales: Tensor) -> Offer | None:
    # A model in float32 is there to be exact, and has no tensor cores to gain from.
    if not scales.is_cuda or ops.NAME != "triton" or scales.dtype == torch.float32:
        return None
    from testbed.kernels.triton.product_candidates import candidates

    return partial(candidates, capability=torch.cuda.get_device_capability(scales.device))


@dataclass(frozen=True)
class _Trial:
    """Compares and times products on a model's own matrices of one kind."""

    kind: MatrixKind
    matrices: QuantizedMatrices
    rows: RowRange

    def pick(self, candidates: Mapping[str, Product], in_graph: bool) -> str:
        """Returns the name of the product to use."""
        kind = self.kind
        return choose(
            f"{self.matrices.name} of {kind.outputs:,} by {kind.inputs:,}, {self.rows.describe()}",
            candidates,
            is_right=self._is_right,
            workloads=self._workloads,
            device=self._scales.device,
            sizes=(kind, self.rows, self._scales.dtype),
            in_graph=in_graph,
        )

    @property
    def _scales(self) -> Tensor:
        scales = self.matrices.by_layer[0].scales
        assert scales is not None
        return scales

    def _is_right(self, product: Product) -> bool:
        # One more row ends within a tile. This call also compiles all that the range will need.
        rows = self.rows.typical
        if rows != self.rows.last:
            rows += 1
        x, *starts = self._arguments(rows)
        matrix = self.matrices.by_layer[0]
        exact = own_product(reference, self.kind, product.quantizes_activations)
        return is_close(product.run(x, matrix, *starts), exact.run(x.float(), matrix, *starts), x.dtype)

    def _workloads(self, product: Product) -> list[Work]:
        x, *starts = self._arguments(self.rows.typical)
        by_layer = self.matrices.by_layer
        # With the most rows a product waits for arithmetic, wherever its weights are.
        layers = 1 if self.rows.last is None else ceil(_TRIAL_BYTES / by_layer[0].weight.nbytes)

        def work() -> None:
            for matrix in by_layer[:layers]:
                product.run(x, matrix, *starts)

        return [work]

    def _arguments(self, rows: int) -> list[Tensor]:
        """Returns random activations and, for experts, where each one's even share of the rows starts."""
        like = self._scales
        generator = torch.Generator(like.device).manual_seed(0)
        x = torch.randn(rows, self.kind.inputs, generator=generator, dtype=like.dtype, device=like.device)
        experts = self.kind.experts
        if not experts:
            return [x]
        return [x, torch.arange(experts + 1, dtype=torch.int32, device=like.device) * rows // experts]
