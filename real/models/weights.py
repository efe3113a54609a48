"""A model's weights as the kernels want them: projections of one input fused, packed, and stacked over the layers."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from testbed.kernels.interface import KernelBackend, Layers, Matrix
from testbed.kernels.quantization import Quantized, concatenate, dequantize
from testbed.real.models.config import MlpGroup, ModelConfig
from testbed.real.models.experts_config import ExpertsConfig

# Gives the tensor of a checkpoint's name, which must have that shape.
Source = Callable[[str, tuple[int, ...]], Tensor]
# Gives the weights of the linear layer of that name, `[outputs, inputs]`.
QuantizedSource = Callable[[str, tuple[int, int]], Quantized]


class Weights(NamedTuple):
    """All tensors of a model, or of one worker's shard of it."""

    embedding: Matrix
    # Those of the first of the config's `mlp_groups`.
    layers: Layers
    # What `AttentionImpl.load` gave, for each of the config's `attention_groups`.
    attention: tuple[Any, ...]
    norm: Tensor
    head: Matrix
    # The final norm's, if that is LayerNorm.
    norm_bias: Tensor | None = None
    # Learned positions, which are added to the embeddings.
    position_embedding: Tensor | None = None
    # The weight and the bias of a LayerNorm of the embeddings.
    embedding_norm: tuple[Tensor, Tensor] | None = None
    # Those of the second, where dense layers lie among layers with experts.
    dense_layers: Layers | None = None

    @property
    def by_mlp_group(self) -> tuple[Layers, ...]:
        """The layers of each of the config's `mlp_groups`."""
        return (self.layers, self.dense_layers) if self.dense_layers else (self.layers,)

    @property
    def read_each_step(self) -> tuple[Any, ...]:
        """The weights that a step reads whole: all but the embedding and the final norm."""
        return self.by_mlp_group, self.attention, self.head


def random_source(device: torch.device, dtype: torch.dtype, seed: int) -> Source:
    """Returns a source of random weights, scaled so that activations stay near 1.

    Zeros would not do: arithmetic on them draws less power, and would time too well.
    """
    generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=device)
        if "norm" in name:
            return values.fill_(1)
        bound = (3 / shape[-1]) ** 0.5
        return values.uniform_(-bound, bound, generator=generator)

    return draw


def arrange(
    config: ModelConfig,
    source: Source,
    ops: KernelBackend,
    dtype: torch.dtype,
    device: torch.device,
    quantized: QuantizedSource | None = None,
    quantize_embeddings: bool = False,
) -> Weights:
    """Reads a model's weights, and lays them out for the kernels of `ops`.

    The layers' matrices come from `quantized`, if there is one, and with `quantize_embeddings` all others too.
    """
    reader = _WeightReader(config, source, ops, dtype, device, quantized, range(config.num_layers))
    is_tied = config.tie_word_embeddings
    embedding = head = Matrix(torch.empty(0, dtype=dtype, device=device), None, 0)
    if config.has_embedding or (is_tied and config.has_head):
        embedding = reader.vocab_matrix("model.embed_tokens", quantize_embeddings)
    (layers, *dense_layers), attention = reader.layers()
    if is_tied:
        head = embedding
    elif config.has_head:
        head = reader.vocab_matrix("lm_head", quantize_embeddings)
    hidden_size = config.hidden_size
    weights = Weights(embedding, layers, attention, reader.read("model.norm.weight", hidden_size), head)
    if dense_layers:
        weights = weights._replace(dense_layers=dense_layers[0])
    if config.layer_norm:
        weights = weights._replace(norm_bias=reader.read("model.norm.bias", hidden_size))
    if config.has_embedding and config.learned_positions:
        table = reader.read("model.embed_positions.weight", config.learned_positions, hidden_size)
        weights = weights._replace(position_embedding=table)
    if config.has_embedding and config.family == "bloom":
        weight = reader.read("model.embed_norm.weight", hidden_size)
        bias = reader.read("model.embed_norm.bias", hidden_size)
        weights = weights._replace(embedding_norm=(weight, bias))
    return weights


@dataclass(frozen=True)
class _WeightReader:
    """Reads tensors by their names in a checkpoint. A random source draws them in the order of the reads."""

    config: ModelConfig
    source: Source
    ops: KernelBackend
    dtype: torch.dtype
    device: torch.device
    quantized: QuantizedSource | None
    # The layers that it stacks, counted from the config's first.
    layer_indices: Sequence[int]

    def layers(self) -> tuple[list[Layers], tuple[Any, ...]]:
        """Returns the layers' weights for each group of their MLPs, and for each group of their attention."""
        readers = [(replace(self, layer_indices=group.layers), group) for group in self.config.mlp_groups]
        mlps = [reader._mlp(group) for reader, group in readers]
        groups = self.config.attention_groups.items()
        attention = tuple(impl.load(replace(self, layer_indices=indices)) for impl, indices in groups)
        layers = [reader._layers(group, *mlp) for (reader, group), mlp in zip(readers, mlps, strict=True)]
        return layers, attention

    def _layers(self, group: MlpGroup, gate_up: Matrix, down: Matrix) -> Layers:
        config = self.config
        layers = Layers(
            attention_norm=self.tensor("input_layernorm.weight", config.hidden_size),
            mlp_norm=self.tensor("post_attention_layernorm.weight", config.hidden_size),
            gate_up=gate_up,
            down=down,
            router=None,
            windows=tuple(config.windows[index] for index in group.layers),
            eps=config.rms_norm_eps,
            routing=None,
        )
        if config.layer_norm:
            layers = layers._replace(
                attention_norm_bias=self.tensor("input_layernorm.bias", config.hidden_size),
                mlp_norm_bias=self.tensor("post_attention_layernorm.bias", config.hidden_size),
                is_gated=False,
            )
        return self._with_experts(layers, group.experts) if group.experts else layers

    def _with_experts(self, layers: Layers, experts: ExpertsConfig) -> Layers:
        """Adds the router and any shared experts."""
        # As in vLLM the router is never quantised, since a small error there sends a token to another expert.
        router = replace(self, quantized=None).linear(
            experts.module, self.config.hidden_size, {"gate": experts.count}, has_bias=False
        )
        layers = layers._replace(router=router, routing=experts.routing._replace(first=experts.local.start))
        if experts.routing.is_sigmoid:
            # Its entries differ by less than 16 bits can tell.
            exact = replace(self, dtype=torch.float32)
            bias = exact.tensor(f"{experts.module}.gate.e_score_correction_bias", experts.count)
            layers = layers._replace(correction_bias=bias)
        if experts.shared_size:
            gate_up, down = self._dense_mlp(f"{experts.module}.shared_experts", experts.shared_size)
            layers = layers._replace(shared_gate_up=gate_up, shared_down=down)
        return layers

    def vocab_matrix(self, name: str, quantize: bool) -> Matrix:
        """Returns the embedding or the LM head."""
        vocab_size = self.config.vocab_size
        tensors = self._fuse({name: vocab_size}, self.config.hidden_size, quantize)
        weight, *scales = (large_tensor(tensor.shape, tensor.dtype, tensor.device).copy_(tensor) for tensor in tensors)
        return Matrix(weight, None, vocab_size, *scales)

    def read(self, name: str, *shape: int) -> Tensor:
        return self.source(name, shape).to(self.device, self.dtype).to(self.ops.activation_dtype(self.dtype))

    def _mlp(self, group: MlpGroup) -> tuple[Matrix, Matrix]:
        """Returns the fused gate and up projections, and the down projection."""
        hidden_size = self.config.hidden_size
        width = group.intermediate_size
        if experts := group.experts:
            gate_name, up_name, down_name = experts.projections
            gate_up = self._expert_linear(experts, hidden_size, {gate_name: width, up_name: width})
            return gate_up, self._expert_linear(experts, width, {down_name: hidden_size})
        return self._dense_mlp("mlp", width)

    def _dense_mlp(self, module: str, width: int) -> tuple[Matrix, Matrix]:
        hidden_size = self.config.hidden_size
        has_bias = self.config.mlp_bias
        names = ("up_proj",) if self.config.layer_norm else ("gate_proj", "up_proj")
        gate_up = self.linear(module, hidden_size, dict.fromkeys(names, width), has_bias)
        return gate_up, self.linear(module, width, {"down_proj": hidden_size}, has_bias)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns the tensor of that name in each layer, stacked."""
        (weight,) = self._stack_layers(lambda layer: [self.read(f"{layer}.{name}", *shape)])
        return weight

    def plain_matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        """Returns the weight of that projection in each layer, stacked, and widened if it is quantised."""
        quantized = self.quantized
        if not quantized:
            return self.tensor(f"{name}.weight", outputs, inputs)

        def read_weight(layer: str) -> list[Tensor]:
            weight = dequantize(*concatenate([quantized(f"{layer}.{name}", (outputs, inputs))]))
            return [weight.to(self.device, self.ops.activation_dtype(self.dtype))]

        (stack,) = self._stack_layers(read_weight)
        return stack

    def linear(self, module: str, inputs: int, outputs: dict[str, int], has_bias: bool) -> Matrix:
        """Returns a module's projections as one matrix for each layer. `outputs` has their sizes, by name."""

        def read_weights(layer: str) -> list[Tensor]:
            return self._fuse(_prefixed(f"{layer}.{module}", outputs), inputs, quantize=True)

        def read_bias(layer: str) -> list[Tensor]:
            return [torch.cat([self.read(f"{layer}.{module}.{name}.bias", size) for name, size in outputs.items()])]

        weight, *scales = self._stack_layers(read_weights)
        bias = None
        if has_bias:
            (bias,) = self._stack_layers(read_bias)
        return Matrix(weight, bias, sum(outputs.values()), *scales)

    def _expert_linear(self, experts: ExpertsConfig, inputs: int, outputs: dict[str, int]) -> Matrix:
        """Returns the experts' projections as one matrix for each layer and each local expert."""

        def read_weights(layer: str) -> list[Tensor]:
            by_expert = []
            for expert in experts.local:
                prefix = f"{layer}.{experts.module}.experts.{expert}"
                by_expert.append(self._fuse(_prefixed(prefix, outputs), inputs, quantize=True))
            return [torch.stack(tensors) for tensors in zip(*by_expert, strict=True)]

        weight, *scales = self._stack_layers(read_weights)
        return Matrix(weight, None, sum(outputs.values()), *scales)

    def _fuse(self, outputs: dict[str, int], inputs: int, quantize: bool) -> list[Tensor]:
        """Returns the named projections as one packed weight, followed by its scales if it has any."""
        if quantize and self.quantized:
            codes, scales = concatenate([self.quantized(name, (size, inputs)) for name, size in outputs.items()])
            return [self.ops.pack(codes.to(self.device)), scales.to(self.device)]
        parts = [
            self.source(f"{name}.weight", (size, inputs)).to(self.device, self.dtype) for name, size in outputs.items()
        ]
        # Concatenating a single part would copy it.
        return [self.ops.pack(torch.cat(parts) if len(parts) > 1 else parts[0])]

    def _stack_layers(self, read_layer: Callable[[str], list[Tensor]]) -> list[Tensor]:
        """Stacks over the layers each tensor that `read_layer` returns for a layer's name.

        It reads one layer at a time, so that the model is never in memory twice.
        """
        num_layers = len(self.layer_indices)
        stacks: list[Tensor] = []
        for index, layer in enumerate(self.layer_indices):
            tensors = read_layer(f"model.layers.{self.config.first_layer + layer}")
            if index == 0:
                stacks = [large_tensor((num_layers, *like.shape), like.dtype, like.device) for like in tensors]
            for stack, tensor in zip(stacks, tensors, strict=True):
                stack[index] = tensor
        return stacks


def _prefixed(prefix: str, outputs: dict[str, int]) -> dict[str, int]:
    return {f"{prefix}.{name}": size for name, size in outputs.items()}


def large_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an uninitialised tensor. On a CPU it asks for huge pages, which spare page faults and TLB misses."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
