"""Which part of a model one worker holds, and how to read just that."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from torch import Tensor
from torch.nn import functional

from testbed.config.settings import Settings
from testbed.errors import InputError
from testbed.kernels.quantization import Quantized
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.weights import QuantizedSource, Source


class Cut(NamedTuple):
    """A worker's share of a projection's outputs, or of its inputs."""

    of_inputs: bool
    span: slice
    whole: int

    def whole_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0], self.whole) if self.of_inputs else (self.whole, *shape[1:])


@dataclass(frozen=True)
class Shard:
    """Ranks count from the last stage, so that rank 0 has the logits."""

    whole: ModelConfig
    parts: int = 1
    stages: int = 1
    # Whether the parts of a layer hold whole experts, and not a slice of each.
    by_experts: bool = False
    rank: int = 0

    @classmethod
    def of(cls, whole: ModelConfig, settings: Settings, rank: int = 0) -> Self:
        sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
        return cls(whole, *sizes, bool(settings.enable_expert_parallel), rank)

    def check(self) -> None:
        """Raises `InputError`."""
        whole = self.whole
        if self.by_experts and not whole.experts:
            raise InputError("--enable-expert-parallel needs a model with experts. Leave it out.")
        if self.stages > whole.num_layers:
            raise InputError(
                f"--pipeline-parallel-size {self.stages} cannot divide this model's {whole.num_layers} layers. "
                f"Choose from 1 to {whole.num_layers}."
            )
        heads, kv_heads = whole.num_heads, whole.num_kv_heads
        last = whole.experts.count if whole.experts and self.by_experts else whole.intermediate_size
        sizes = [n for n in range(1, heads + 1) if not (heads % n or last % n or (kv_heads % n and n % kv_heads))]
        if self.parts not in sizes:
            raise InputError(
                f"--tensor-parallel-size {self.parts} cannot divide this model's {heads} heads, {kv_heads} KV heads "
                f"and {last} {'experts' if self.by_experts else 'MLP units'}. "
                f"Choose from: {', '.join(map(str, sizes))}."
            )

    @property
    def part(self) -> int:
        return self.rank % self.parts

    @property
    def stage(self) -> int:
        return self.stages - 1 - self.rank // self.parts

    @property
    def layers(self) -> range:
        """Where they do not come out even, the last stage, which has the head too, gets fewer."""
        return range(*(-(-stage * self.whole.num_layers // self.stages) for stage in (self.stage, self.stage + 1)))

    @property
    def kv_heads(self) -> range:
        """With more parts than there are of these, neighbours hold copies."""
        first = self.part * self.whole.num_kv_heads // self.parts
        return range(first, first + max(1, self.whole.num_kv_heads // self.parts))

    @cached_property
    def config(self) -> ModelConfig:
        """The sizes of what is held. The last part of the vocabulary may be padded."""
        whole, experts, layers = self.whole, self.whole.experts, self.layers
        if experts and self.by_experts:
            each = experts.count // self.parts
            experts = replace(experts, held=range(self.part * each, (self.part + 1) * each))
        return replace(
            whole,
            vocab_size=-(-whole.vocab_size // self.parts),
            intermediate_size=whole.intermediate_size // (1 if self.by_experts else self.parts),
            num_layers=len(layers),
            num_heads=whole.num_heads // self.parts,
            num_kv_heads=len(self.kv_heads),
            windows=whole.windows[layers.start : layers.stop],
            experts=experts,
            first_layer=layers.start,
            has_embedding=self.stage == 0,
            has_head=self.stage == self.stages - 1,
        )

    def cut(self, projection: str) -> Cut | None:
        """None for what every part holds whole."""
        own, whole, head_dim = self.config, self.whole, self.whole.head_dim
        if projection in ("k_proj", "v_proj"):
            heads = self.kv_heads
            return Cut(False, slice(heads.start * head_dim, heads.stop * head_dim), whole.num_kv_heads * head_dim)
        if projection in ("q_proj", "o_proj"):
            size, total = own.num_heads * head_dim, whole.num_heads * head_dim
        elif projection in ("embed_tokens", "lm_head"):
            size, total = own.vocab_size, whole.vocab_size
        elif projection in ("gate_proj", "up_proj", "down_proj", "w1", "w3", "w2") and not self.by_experts:
            size, total = own.intermediate_size, whole.intermediate_size
        else:
            return None
        return Cut(projection in ("o_proj", "down_proj", "w2"), slice(self.part * size, (self.part + 1) * size), total)

    def of_kv(self, blocks: Tensor) -> Tensor:
        """A view of its share of `[blocks, layers, 2, kv_heads, block_size, head_dim]`."""
        return blocks[:, self.layers.start : self.layers.stop, :, self.kv_heads.start : self.kv_heads.stop]

    def source(self, whole: Source) -> Source:
        """A checkpoint's tensors are mapped and not read, so only the share is ever copied into memory."""

        def read(name: str, shape: tuple[int, ...]) -> Tensor:
            if not (cut := self.cut(name.split(".")[-2])):
                return whole(name, shape)
            if cut.of_inputs and len(shape) == 1:
                # The parts' results are summed, so only one adds the bias.
                return whole(name, shape) * (self.part == 0)
            stored = whole(name, cut.whole_shape(shape))
            share = stored[:, cut.span] if cut.of_inputs else stored[cut.span]
            return (functional.pad(share, (0, 0, 0, shape[0] - len(share))) if len(share) < shape[0] else share).clone()

        return read if self.parts > 1 else whole

    def quantized_source(self, whole: QuantizedSource) -> QuantizedSource:
        """It raises CheckpointError."""

        def read(name: str, shape: tuple[int, int]) -> Quantized:
            cut = self.cut(name.rpartition(".")[2])
            assert cut
            outputs, inputs = cut.whole_shape(shape)
            codes, scales = whole(name, (outputs, inputs))
            if not cut.of_inputs:
                return Quantized(codes[cut.span], scales[cut.span])
            if codes.shape[1] % self.parts or (scales.shape[1] > 1 and scales.shape[1] % self.parts):
                raise CheckpointError(f"--tensor-parallel-size {self.parts} would split a group of {name}. Lower it.")
            return Quantized(*(own.chunk(self.parts, 1)[self.part % own.shape[1]] for own in (codes, scales)))

        return read if self.parts > 1 else whole
