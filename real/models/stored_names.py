"""Reads checkpoints that name, fuse or transpose their tensors otherwise than Llama's do, under Llama's names."""

import re
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from testbed.real.models.attention.variants import Phi3AttentionImpl
from testbed.real.models.config import CheckpointError, ModelConfig
from testbed.real.models.weights import Source

_TENSOR = re.compile(r"model\.(layers\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<kind>weight|bias)")
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")


class _Layout(NamedTuple):
    """How one family stores its tensors."""

    # What comes before all names but the LM head's. A checkpoint of the base model alone leaves it out.
    prefix: str
    layers: str
    # Its names of modules, by Llama's. Modules that share a name are fused, in this order.
    modules: dict[str, str]
    # Whether the layers' matrices are `[inputs, outputs]`, as transformers' Conv1D has them.
    is_transposed: bool = False
    # Whether each head's query, key and value lie together.
    interleaves_heads: bool = False


_LAYOUTS = {
    "phi3": _Layout(
        "model.", "layers", dict.fromkeys(_QKV, "self_attn.qkv_proj") | dict.fromkeys(_GATE_UP, "mlp.gate_up_proj")
    ),
    "gpt2": _Layout(
        "transformer.",
        "h",
        {
            "embed_tokens": "wte",
            "embed_positions": "wpe",
            "input_layernorm": "ln_1",
            **dict.fromkeys(_QKV, "attn.c_attn"),
            "self_attn.o_proj": "attn.c_proj",
            "post_attention_layernorm": "ln_2",
            "mlp.up_proj": "mlp.c_fc",
            "mlp.down_proj": "mlp.c_proj",
            "norm": "ln_f",
        },
        is_transposed=True,
    ),
    "bloom": _Layout(
        "transformer.",
        "h",
        {
            "embed_tokens": "word_embeddings",
            "embed_norm": "word_embeddings_layernorm",
            **dict.fromkeys(_QKV, "self_attention.query_key_value"),
            "self_attn.o_proj": "self_attention.dense",
            "mlp.up_proj": "mlp.dense_h_to_4h",
            "mlp.down_proj": "mlp.dense_4h_to_h",
            "norm": "ln_f",
        },
        interleaves_heads=True,
    ),
}


def refuse_stored_quantization(config: ModelConfig) -> None:
    """Refuses a quantised checkpoint of these families, since its codes and scales would have to be split as well."""
    if config.quant_config and config.family in _LAYOUTS:
        raise CheckpointError(
            f"quantised {config.family} checkpoints (quantization_config) are not supported. "
            "Use the plain checkpoint with --quantization."
        )


def stored_name(config: ModelConfig, stored_names: Container[str], name: str) -> str:
    """Returns the name in a checkpoint of the tensor that holds what Llama calls `name`."""
    layout = _LAYOUTS.get(config.family)
    match = _TENSOR.fullmatch(name)
    if not (layout and match):
        return name
    module = layout.modules.get(match["module"], match["module"])
    if match["layer"]:
        module = f"{layout.layers}.{match['layer']}.{module}"
    bare_name = f"{module}.{match['kind']}"
    return bare_name if bare_name in stored_names else layout.prefix + bare_name


def under_llama_names(whole: ModelConfig, stored_names: Container[str], stored: Source) -> Source:
    """Returns a source that takes Llama's names and shapes, given the config of the whole model."""
    layout = _LAYOUTS.get(whole.family)
    if not layout:
        return stored
    attention = whole.attention[0]
    qkv_sizes = attention.matrices()["qkv"].outputs_by_projection.values()
    fused_sizes = dict(zip(_QKV, qkv_sizes, strict=True))
    if not whole.layer_norm:
        fused_sizes |= dict.fromkeys(_GATE_UP, whole.intermediate_size)

    def read_module(name: str, shape: tuple[int, ...]) -> Tensor:
        name = stored_name(whole, stored_names, name)
        if layout.is_transposed and len(shape) == 2:
            return stored(name, shape[::-1]).T
        return stored(name, shape)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        match = _TENSOR.fullmatch(name)
        if not (match and match["layer"]):
            return stored(stored_name(whole, stored_names, name), shape)
        module = match["module"]
        if module not in fused_sizes:
            return read_module(name, shape).contiguous()
        parts = _QKV if module in _QKV else _GATE_UP
        sizes = [fused_sizes[part] for part in parts]
        fused = read_module(name, (sum(sizes), *shape[1:]))
        if layout.interleaves_heads:
            fused = fused.unflatten(0, (attention.num_heads, len(parts), -1)).transpose(0, 1).flatten(0, 2)
        tensor = fused.split(sizes)[parts.index(module)]
        if isinstance(attention, Phi3AttentionImpl) and module in _QKV[:2]:
            order = torch.tensor(attention.dimension_order())
            tensor = tensor.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1)
        return tensor.contiguous()

    return read
