"""Which part of a model one worker holds, and how to read just that."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.quantization import Quantized
from testbed.real.models.attention.base import Cut, Feature, require_feature
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.weights import QuantizedSource, Source

_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "w1", "w3", "w2")
# These are split by their inputs, and all others by their outputs.
_ROW_PARALLEL_PROJECTIONS = ("down_proj", "w2")
_LAYER_TENSOR = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<module>\w+)\.(?P<projection>\w+)")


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
        if self.tp_size == 1:
            return
        require_feature(whole.attention, Feature.TENSOR_PARALLEL)
        groups = whole.attention_groups
        mlp_size = whole.intermediate_size
        mlp_unit = "MLP units"
        if whole.experts and self.expert_parallel:
            mlp_size = whole.experts.count
            mlp_unit = "experts"
        # These are sliced even where the routed experts are not.
        other_sizes = {"units of a dense MLP": whole.dense_size}
        if whole.experts:
            other_sizes["units of shared experts"] = whole.experts.shared_size
        mlp_sizes = {unit: size for unit, size in {mlp_unit: mlp_size, **other_sizes}.items() if size}

        def divides(size: int) -> bool:
            return gcd(*mlp_sizes.values()) % size == 0 and all(attention.is_divisible_by(size) for attention in groups)

        if not divides(self.tp_size):
            mixers = [attention.mixer for attention in groups]
            heads = ", ".join(f"{mixer.num_heads} heads, {mixer.num_kv_heads} KV heads" for mixer in mixers)
            mlps = " and ".join(f"{size} {unit}" for unit, size in mlp_sizes.items())
            sizes = filter(divides, range(1, mlp_size + 1))
            raise InputError(
                f"--tensor-parallel-size {self.tp_size} cannot divide this model's {heads} "
                f"and {mlps}. Choose from: {', '.join(map(str, sizes))}."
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
        if experts:
            experts = replace(experts, shared_size=experts.shared_size // self.tp_size)
        return replace(
            whole,
            vocab_size=-(-whole.vocab_size // self.tp_size),
            intermediate_size=intermediate_size,
            num_layers=len(layers),
            attention=tuple(
                replace(whole.attention[layer], tp_size=self.tp_size, tp_rank=self.tp_rank) for layer in layers
            ),
            windows=whole.windows[layers.start : layers.stop],
            experts=experts,
            dense_size=whole.dense_size // self.tp_size,
            first_layer=layers.start,
            has_embedding=self.pp_rank == 0,
            has_head=self.pp_rank == self.pp_size - 1,
        )

    def cut(self, projection: str) -> Cut | None:
        """Returns its share of a projection that all layers have alike, or None if every rank holds all of it."""
        return self.config.attention[0].cut(projection) or self._cut_outside_attention(projection)

    def _cut_of_tensor(self, name: str) -> Cut | None:
        """Returns its share of the tensor with that name in a checkpoint."""
        *_, projection, _ = name.split(".")
        if match := _LAYER_TENSOR.match(name):
            attention = self.config.attention[int(match["layer"]) - self.layers.start]
            if match["module"] == attention.module:
                return attention.cut(match["projection"])
            if projection in _MLP_PROJECTIONS and (width := self._width_beside_routed_experts(match)):
                return self._even_cut(projection, width // self.tp_size, width)
        return self._cut_outside_attention(projection)

    def _width_beside_routed_experts(self, tensor: re.Match[str]) -> int:
        """Returns the whole width of the shared experts or dense layer that a tensor is in, or else 0."""
        whole = self.whole
        if int(tensor["layer"]) in whole.dense_layers:
            return whole.dense_size
        if whole.experts and tensor["projection"] == "shared_experts":
            return whole.experts.shared_size
        return 0

    def _cut_outside_attention(self, projection: str) -> Cut | None:
        local = self.config
        whole = self.whole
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
        kv_heads = self.config.attention[0].kv_heads
        return blocks[:, self.layers.start : self.layers.stop, :, kv_heads.start : kv_heads.stop]

    def source(self, whole: Source) -> Source:
        """Returns a source of its share of each tensor.

        A checkpoint's tensors are mapped and not read, so only the share is ever copied into memory.
        """
        if self.tp_size == 1:
            return whole

        def read(name: str, shape: tuple[int, ...]) -> Tensor:
            cut = self._cut_of_tensor(name)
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
            cut = self._cut_of_tensor(f"{name}.weight")
            if not cut:
                return whole(name, shape)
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
