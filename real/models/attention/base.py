"""What the engine asks of one kind of attention. The decoder, the loader and the KV pool know nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from testbed.errors import InputError
from testbed.kernels.interface import AttentionBatch, FusedLayers, KernelBackend, Layers, Matrix
from testbed.models.mixers.base import Mixer

# Takes a step's positions and batch, and returns the `metadata` of `AttentionImpl.forward`.
MetadataBuilder = Callable[[Tensor, AttentionBatch], Any]


class UnsupportedAttentionError(Exception):
    """A config asks for attention that the engine cannot compute."""


class Feature(Enum):
    """What a kind of attention is refused unless it lists it. The values are for messages."""

    # It needs `cut`, and sizes that follow `tp_size`.
    TENSOR_PARALLEL = "--tensor-parallel-size above 1"
    # It needs `matrices`, and must use them only through `ops.linear`.
    QUANTIZED_WEIGHTS = "quantised weights (--quantization)"
    LORA = "adapters (--lora-modules)"
    # Its cache then holds integers, as `kernels/quantization.py` says.
    QUANTIZED_CACHE = "an FP8 cache (--kv-cache-dtype)"
    # These two need a cache that is laid out as in `kernels/attention/paged.py`.
    KV_TRANSFER = "KV transfer (--kv-tier, or separate prefill and decode replicas)"
    DRAFTING = "drafting for another model"


# These keep one tensor for all layers.
_NEED_EQUAL_LAYERS = (Feature.LORA, Feature.KV_TRANSFER, Feature.DRAFTING)


class FusedMatrix(NamedTuple):
    """One of a layer's matrices, which may hold several of the checkpoint's projections."""

    inputs: int
    outputs_by_projection: dict[str, int]


class Cut(NamedTuple):
    """A worker's share of a projection's outputs, or of its inputs."""

    of_inputs: bool
    span: slice
    # The size of that side in the whole model.
    full_size: int

    def full_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape in the checkpoint of a tensor whose share has `shape`."""
        if self.of_inputs:
            return shape[0], self.full_size
        return self.full_size, *shape[1:]


class LayerReader(Protocol):
    """Reads a tensor of some layers by its name in a layer, and stacks it over them. Sizes are one worker's."""

    def linear(self, module: str, inputs: int, outputs: dict[str, int], has_bias: bool) -> Matrix:
        """Returns a module's projections as one matrix for `ops.linear`. `outputs` has their sizes, by name."""

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor as it is stored, in the type of the activations."""

    def plain_matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        """Returns a projection's weight as `[outputs, inputs]` in the type of the activations, even if quantised."""


class FusedDecoder(NamedTuple):
    """All layers in one call."""

    layers: FusedLayers
    # Makes the rotation that they take from a step's positions.
    rotation: Callable[[Tensor], Any]


@dataclass(frozen=True, kw_only=True)
class AttentionImpl(ABC):
    """One worker's share of a layer's attention. It holds sizes and options, and no tensors.

    Layers with equal ones form a group, whose weights are stacked and whose metadata is built once a step.
    """

    # Its name in a checkpoint's layer.
    module: ClassVar[str] = "self_attn"
    features: ClassVar[Collection[Feature]] = ()

    # Of the whole layer. Its window is 0, since a group's layers may differ in that.
    mixer: Mixer
    hidden_size: int
    tp_size: int = 1
    tp_rank: int = 0

    @classmethod
    def from_config(cls, mixer: Mixer, raw: dict[str, Any], hf_config: Any) -> Self:
        """Reads its options from config.json, as it is and as parsed. Raises `UnsupportedAttentionError`."""
        return cls(mixer=mixer, hidden_size=hf_config.hidden_size)

    def for_layer(self, index: int, hf_config: Any) -> Self:
        """Returns it with any options that the config gives to that layer alone."""
        return self

    @property
    def kind(self) -> str:
        """What messages call it, after "Layers with"."""
        return type(self.mixer).__name__

    @abstractmethod
    def load(self, reader: LayerReader) -> Any:
        """Returns the weights of a group's layers, as a `NamedTuple` of what `reader` gives."""

    @abstractmethod
    def cache_shape(self, ops: KernelBackend, num_blocks: int, block_size: int) -> tuple[int, ...]:
        """Returns the shape of one layer's cache. Blocks lie along dimension 1, where swaps and forks copy them."""

    def metadata_builder(self, ops: KernelBackend, device: torch.device, windows: Collection[int]) -> MetadataBuilder:
        """Returns what prepares each step for a group, whose layers have these windows."""
        return lambda positions, batch: (positions, batch)

    @abstractmethod
    def forward(self, weights: Any, window: int, ops: KernelBackend, x: Tensor, cache: Tensor, metadata: Any) -> Tensor:
        """Writes the tokens to one layer's cache, and returns its output. That and `x` are `[T, hidden_size]`.

        `weights` are that layer's part of what `load` gave. The outputs of tensor-parallel ranks are summed.
        """

    def project_in(self, weights: Any, ops: KernelBackend, x: Tensor) -> Tensor:
        """Runs the start of `forward`, as far as each token is computed by itself. A piecewise graph captures it."""
        return x

    def attend(self, weights: Any, window: int, ops: KernelBackend, x: Tensor, cache: Tensor, metadata: Any) -> Tensor:
        """Runs what `forward` does between `project_in` and `project_out`. No piecewise graph captures it."""
        return self.forward(weights, window, ops, x, cache, metadata)

    def project_out(self, weights: Any, ops: KernelBackend, attended: Tensor) -> Tensor:
        """Runs the end of `forward`, in which each token is computed by itself. A piecewise graph captures it."""
        return attended

    @property
    def attend_widths(self) -> tuple[int, int]:
        """The widths of what `attend` takes, and of what it gives."""
        return self.hidden_size, self.hidden_size

    def unused_tensors(self) -> list[str]:
        """Returns the names in `module` of tensors that its options leave out, and so a checkpoint must not have."""
        return []

    def matrices(self) -> dict[str, FusedMatrix]:
        """Returns the matrices among its weights, by their fields."""
        return {}

    def cut(self, projection: str) -> Cut | None:
        """Returns this rank's share of what has that name in `module`, or None if every rank holds all of it."""
        return None

    def supports_graphs(self, ops: KernelBackend) -> bool:
        """Says whether a CUDA graph can capture it. If not, the model has only piecewise graphs."""
        return False

    def fuse_layers(self, ops: KernelBackend, layers: Layers, weights: Any) -> FusedDecoder | None:
        """Returns a way to run a model whose layers are all of this group in one call, if there is one."""
        return None

    def wrong_kernels(
        self, ops: KernelBackend, like: Tensor, kv_dtype: torch.dtype, block_size: int, window: int
    ) -> list[str]:
        """Runs any GPU kernels of its own beside the reference, and returns the names of those that differ."""
        return []

    def is_divisible_by(self, tp_size: int) -> bool:
        """Says whether so many ranks can share its heads."""
        kv_heads = self.mixer.num_kv_heads
        splits_or_copies_kv = kv_heads % tp_size == 0 or tp_size % kv_heads == 0
        return self.mixer.num_heads % tp_size == 0 and splits_or_copies_kv

    @property
    def num_heads(self) -> int:
        """How many query heads this rank holds."""
        return self.mixer.heads_per_gpu(self.tp_size)

    @property
    def kv_heads(self) -> range:
        """The KV heads that this rank holds. With more ranks than heads, neighbours hold copies."""
        first = self.tp_rank * self.mixer.num_kv_heads // self.tp_size
        return range(first, first + self.mixer.kv_heads_per_gpu(self.tp_size))


def require_feature(layers: Sequence[AttentionImpl], feature: Feature) -> None:
    """Raises `InputError` unless a model with this attention in its layers supports the feature."""
    for attention in layers:
        if feature not in attention.features:
            raise InputError(
                f"Layers with {attention.kind} do not support {feature.value}. Do without it, or use another model."
            )
    if feature in _NEED_EQUAL_LAYERS and len(set(layers)) > 1:
        raise InputError(
            f"Layers that differ in their attention do not support {feature.value}. "
            "Do without it, or use another model."
        )
