"""A model's weights as the kernels want them: projections of one input fused, packed, and stacked over the layers."""

import mmap
from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from testbed.kernels.interface import KernelBackend, Layers, Matrix, Routing
from testbed.kernels.quantization import Quantized, concatenate
from testbed.real.models.config import ModelConfig

# Gives the tensor of a checkpoint's name, which must have that shape.
Source = Callable[[str, tuple[int, ...]], Tensor]
# Gives the weights of the linear layer of that name, `[outputs, inputs]`.
QuantizedSource = Callable[[str, tuple[int, int]], Quantized]


class Weights(NamedTuple):
    embedding: Matrix
    layers: Layers
    norm: Tensor
    head: Matrix


def random_source(device: torch.device, dtype: torch.dtype, seed: int) -> Source:
    """Scaled so that activations stay near 1. Arithmetic on zeros draws less power, and would time too well."""
    generator = torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=device)
        reach = (3 / shape[-1]) ** 0.5
        return values.fill_(1) if "norm" in name else values.uniform_(-reach, reach, generator=generator)

    return draw


def arrange(
    config: ModelConfig,
    source: Source,
    ops: KernelBackend,
    dtype: torch.dtype,
    device: torch.device,
    quantized: QuantizedSource | None = None,
    narrow_tables: bool = False,
) -> Weights:
    """The layers' matrices come from `quantized`, if there is one, and with `narrow_tables` all others too."""
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    query, kv = config.num_heads * head_dim, config.num_kv_heads * head_dim

    def vector(name: str, size: int) -> Tensor:
        return source(name, (size,)).to(device, dtype).to(ops.activation_dtype(dtype))

    def packed(parts: dict[str, int], inputs: int, narrow: QuantizedSource | None) -> list[Tensor]:
        """The weights, and their scales if they have any."""
        if narrow:
            codes, scales = concatenate([narrow(name, (size, inputs)) for name, size in parts.items()])
            return [ops.pack(codes.to(device)), scales.to(device)]
        rows = [source(f"{name}.weight", (size, inputs)).to(device, dtype) for name, size in parts.items()]
        return [ops.pack(torch.cat(rows) if len(rows) > 1 else rows[0])]

    def stacked(of_layer: Callable[[str], list[Tensor]]) -> list[Tensor]:
        """One layer at a time, so that the model is never in memory twice."""
        for index in range(config.num_layers):
            tensors = of_layer(f"model.layers.{config.first_layer + index}.")
            if not index:
                stacks = [_empty(config.num_layers, own) for own in tensors]
            for stack, own in zip(stacks, tensors, strict=True):
                stack[index] = own
        return stacks

    def norms(name: str, size: int) -> Tensor:
        return stacked(lambda layer: [vector(f"{layer}{name}.weight", size)])[0]

    def matrices(module: str, inputs: int, biased: bool, **parts: int) -> Matrix:
        def named(layer: str) -> dict[str, int]:
            return {f"{layer}{module}.{name}": size for name, size in parts.items()}

        def bias(layer: str) -> list[Tensor]:
            return [torch.cat([vector(f"{name}.bias", size) for name, size in named(layer).items()])]

        weight, *scales = stacked(lambda layer: packed(named(layer), inputs, quantized))
        return Matrix(weight, stacked(bias)[0] if biased else None, sum(parts.values()), *scales)

    def of_experts(inputs: int, outputs: int, *projections: str) -> Matrix:
        def of_layer(layer: str) -> list[Tensor]:
            assert experts
            names = (f"{layer}{experts.module}.experts.{number}" for number in experts.held)
            each = [packed({f"{name}.{own}": outputs for own in projections}, inputs, None)[0] for name in names]
            return [torch.stack(each)]

        return Matrix(stacked(of_layer)[0], None, outputs * len(projections))

    def table(name: str, is_held: bool) -> Matrix:
        if not is_held:
            return Matrix(torch.empty(0, dtype=dtype, device=device), None, 0)
        tensors = packed({name: config.vocab_size}, hidden, quantized if narrow_tables else None)
        weight, *scales = (_empty(1, own)[0].copy_(own) for own in tensors)
        return Matrix(weight, None, config.vocab_size, *scales)

    is_tied = config.tie_word_embeddings
    embedding = table("model.embed_tokens", config.has_embedding or (is_tied and config.has_head))
    if experts := config.experts:
        *widening, narrowing = experts.projections
        gate_up, down = of_experts(hidden, inner, *widening), of_experts(inner, hidden, narrowing)
    else:
        gate_up = matrices("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        down = matrices("mlp", inner, config.mlp_bias, down_proj=hidden)
    layers = Layers(
        attention_norm=norms("input_layernorm", hidden),
        qkv=matrices("self_attn", hidden, config.qkv_bias, q_proj=query, k_proj=kv, v_proj=kv),
        query_norm=norms("self_attn.q_norm", head_dim) if config.head_norms else None,
        key_norm=norms("self_attn.k_norm", head_dim) if config.head_norms else None,
        out=matrices("self_attn", query, config.out_bias, o_proj=hidden),
        mlp_norm=norms("post_attention_layernorm", hidden),
        gate_up=gate_up,
        down=down,
        router=matrices(experts.module, hidden, False, gate=experts.count) if experts else None,
        windows=config.windows,
        eps=config.rms_norm_eps,
        routing=Routing(experts.per_token, experts.normalizes, experts.held.start) if experts else None,
    )
    head = embedding if is_tied else table("lm_head", config.has_head)
    return Weights(embedding, layers, vector("model.norm.weight", hidden), head)


def _empty(count: int, like: Tensor) -> Tensor:
    return large_tensor((count, *like.shape), like.dtype, like.device)


def large_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised. On a CPU it is in huge pages where there are any, which spares page faults and TLB misses."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
