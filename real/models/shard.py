"""Which part of a model one worker holds, and how to read just that."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.quantization import Quantized
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.weights import QuantizedSource, Source

_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "w1", "w3", "w2")
# These are split by their inputs, and all others by their outputs.
_ROW_PARALLEL_PROJECTIONS = ("o_proj", "down_proj", "w2")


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


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model. Ranks count from the last pipeline stage, so that rank 0 has the logits."""

    whole: ModelConfig
    tp_size: int = 1
    pp_size: int = 1
    # Whether the ranks of a stage hold whole experts, and not a slice of each.
    expert_parallel: bool = False
    rank: int = 0

    @classmethod
    def of(cls, whole: ModelConfig, settings: Settings, rank: int = 0) -> Self:
        expert_parallel = bool(settings.enable_expert_parallel)
        return cls(whole, settings.tensor_parallel_size, settings.pipeline_parallel_size, expert_parallel, rank)

    def check(self) -> None:
        """Checks that the parallel sizes divide the model. Raises `InputError`."""
        whole = self.whole
        if self.expert_parallel and not whole.experts:
            raise InputError("--enable-expert-parallel needs a model with experts. Leave it out.")
        if self.pp_size > whole.num_layers:
            raise InputError(
                f"--pipeline-parallel-size {self.pp_size} cannot divide this model's {whole.num_layers} layers. "
                f"Choose from 1 to {whole.num_layers}."
            )
        heads = whole.num_heads
        kv_heads = whole.num_kv_heads
        mlp_size = whole.intermediate_size
        mlp_unit = "MLP units"
        if whole.experts and self.expert_parallel:
            mlp_size = whole.experts.count
            mlp_unit = "experts"

        def divides(size: int) -> bool:
            splits_or_copies_kv = kv_heads % size == 0 or size % kv_heads == 0
            return heads % size == 0 and mlp_size % size == 0 and splits_or_copies_kv

        if not divides(self.tp_size):
            sizes = filter(divides, range(1, heads + 1))
            raise InputError(
                f"--tensor-parallel-size {self.tp_size} cannot divide this model's {heads} heads, {kv_heads} KV heads "
                f"and {mlp_size} {mlp_unit}. Choose from: {', '.join(map(str, sizes))}."
            )

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        """Its pipeline stage, with 0 for the first."""
        return self.pp_size - 1 - self.rank // self.tp_size

    @property
    def layers(self) -> range:
        """The layers that it holds. Where they do not come out even, the last stage, which has the head, gets fewer."""

        def first_layer(stage: int) -> int:
            return -(-stage * self.whole.num_layers // self.pp_size)

        return range(first_layer(self.pp_rank), first_layer(self.pp_rank + 1))

    @property
    def kv_heads(self) -> range:
        """The KV heads that it holds. With more ranks than heads, neighbours hold copies."""
        first = self.tp_rank * self.whole.num_kv_heads // self.tp_size
        return range(first, first + max(1, self.whole.num_kv_heads // self.tp_size))

    @cached_property
    def config(self) -> ModelConfig:
        """The sizes of what it holds. The last rank's part of the vocabulary may be padded."""
        whole = self.whole
        layers = self.layers
        experts = whole.experts
        intermediate_size = whole.intermediate_size
        if experts and self.expert_parallel:
            per_rank = experts.count // self.tp_size
            experts = replace(experts, local=range(self.tp_rank * per_rank, (self.tp_rank + 1) * per_rank))
        else:
            intermediate_size //= self.tp_size
        return replace(
            whole,
            vocab_size=-(-whole.vocab_size // self.tp_size),
            intermediate_size=intermediate_size,
            num_layers=len(layers),
            num_heads=whole.num_heads // self.tp_size,
            num_kv_heads=len(self.kv_heads),
            windows=whole.windows[layers.start : layers.stop],
            experts=experts,
            first_layer=layers.start,
            has_embedding=self.pp_rank == 0,
            has_head=self.pp_rank == self.pp_size - 1,
        )

    def cut(self, projection: str) -> Cut | None:
        """Returns its share of the projection with that name, or None if every rank holds all of it."""
        local = self.config
        whole = self.whole
        head_dim = whole.head_dim
        if projection in ("k_proj", "v_proj"):
            span = slice(self.kv_heads.start * head_dim, self.kv_heads.stop * head_dim)
            return Cut(of_inputs=False, span=span, full_size=whole.num_kv_heads * head_dim)
        if projection in ("q_proj", "o_proj"):
            return self._even_cut(projection, local.num_heads * head_dim, whole.num_heads * head_dim)
        if projection in ("embed_tokens", "lm_head"):
            return self._even_cut(projection, local.vocab_size, whole.vocab_size)
        if projection in _MLP_PROJECTIONS and not self.expert_parallel:
            return self._even_cut(projection, local.intermediate_size, whole.intermediate_size)
        return None

    def _even_cut(self, projection: str, size: int, full_size: int) -> Cut:
        span = slice(self.tp_rank * size, (self.tp_rank + 1) * size)
        return Cut(projection in _ROW_PARALLEL_PROJECTIONS, span, full_size)

    def of_kv(self, blocks: Tensor) -> Tensor:
        """Returns a view of its share of `[blocks, layers, 2, kv_heads, block_size, head_dim]`."""
        return blocks[:, self.layers.start : self.layers.stop, :, self.kv_heads.start : self.kv_heads.stop]

    def source(self, whole: Source) -> Source:
        """Returns a source of its share of each tensor.

        A checkpoint's tensors are mapped and not read, so only the share is ever copied into memory.
        """
        if self.tp_size == 1:
            return whole

        def read(name: str, shape: tuple[int, ...]) -> Tensor:
            *_, projection, _ = name.split(".")
            cut = self.cut(projection)
            if not cut:
                return whole(name, shape)
            if cut.of_inputs and len(shape) == 1:
                # The ranks' results are summed, so only one adds the bias.
                bias = whole(name, shape)
                return bias.clone() if self.tp_rank == 0 else torch.zeros_like(bias)
            stored = whole(name, cut.full_shape(shape))
            share = stored[:, cut.span] if cut.of_inputs else stored[cut.span]
            missing_rows = shape[0] - len(share)
            if missing_rows:
                return functional.pad(share, (0, 0, 0, missing_rows))
            return share.clone()

        return read

    def quantized_source(self, whole: QuantizedSource) -> QuantizedSource:
        """Returns a source of its share of each quantised matrix. The source raises CheckpointError."""
        if self.tp_size == 1:
            return whole

        def read(name: str, shape: tuple[int, int]) -> Quantized:
            *_, projection = name.split(".")
            cut = self.cut(projection)
            assert cut
            outputs, inputs = cut.full_shape(shape)
            codes, scales = whole(name, (outputs, inputs))
            if not cut.of_inputs:
                return Quantized(codes[cut.span], scales[cut.span])
            has_groups = scales.shape[1] > 1
            if codes.shape[1] % self.tp_size or (has_groups and scales.shape[1] % self.tp_size):
                raise CheckpointError(f"--tensor-parallel-size {self.tp_size} would split a group of {name}. Lower it.")
            if has_groups:
                scales = scales.chunk(self.tp_size, dim=1)[self.tp_rank]
            return Quantized(codes.chunk(self.tp_size, dim=1)[self.tp_rank], scales)

        return read
