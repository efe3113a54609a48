"""Reads PEFT's adapters, and refuses by name what is more than a low-rank update of a layer's projections."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from testbed.config.adapters import adapter_error, rank_of
from testbed.config.settings import Settings
from testbed.cost.adapters import unsupported_feature
from testbed.real.models.config import CheckpointError, ModelConfig, read_json
from testbed.real.models.decoder import Model
from testbed.real.models.shard import Shard
from testbed.real.models.side_files import fetch, read_tensors
from testbed.real.models.weights import random_source

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"base_model\.model\.(model\.layers\.(\d+)\.\w+\.(\w+))\.lora_[AB]\.weight")


class Update(NamedTuple):
    """A projection gains `x @ shrink.T @ expand.T`. Both stack all layers, and are zero where one has no update."""

    shrink: Tensor
    expand: Tensor


# By the projection's name.
Adapter = dict[str, Update]


def fused_projections(config: ModelConfig) -> dict[str, tuple[int, dict[str, int]]]:
    """For each matrix of a layer: its inputs, and the projections that it fuses with their outputs."""
    hidden, inner = config.hidden_size, config.intermediate_size
    query, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    attention = {"qkv": (hidden, {"q_proj": query, "k_proj": kv, "v_proj": kv}), "out": (query, {"o_proj": hidden})}
    mlp = {"gate_up": (hidden, {"gate_proj": inner, "up_proj": inner}), "down": (inner, {"down_proj": hidden})}
    return attention if config.experts else attention | mlp


def load_adapters(settings: Settings, model: Model) -> dict[str, Adapter]:
    """They stay in host memory. Raises `InputError`."""
    fused = fused_projections(model.whole).values()
    shapes = {name: (outputs, inputs) for inputs, parts in fused for name, outputs in parts.items()}
    adapters, layers, dtype = {}, model.whole.num_layers, model.ops.activation_dtype(model.dtype)
    draw = random_source(torch.device("cpu"), dtype, settings.seed)
    for name, place in (settings.lora_modules or {}).items():
        try:
            if rank := rank_of(place):
                own = {
                    part: Update(draw(part, (layers, rank, inputs)), draw(part, (layers, outputs, rank)) / 10)
                    for part, (outputs, inputs) in shapes.items()
                }
            else:
                own = _read(place, shapes, layers)
        except CheckpointError as error:
            raise adapter_error(name, error) from None
        if (rank := max(update.shrink.shape[1] for update in own.values())) > (settings.max_lora_rank or rank):
            raise adapter_error(name, f"its rank is {rank}, above --max-lora-rank. Raise that, or leave it out.")
        adapters[name] = {part: Update(*(_on_host(each, dtype, model) for each in own[part])) for part in own}
    return adapters


def part_of(adapter: Adapter, shard: Shard) -> Adapter:
    """Views. Where a projection's inputs are shared out, so are the update's, and the partial sums add up as usual."""
    parts = {}
    for name, update in adapter.items():
        shrink, expand = (own[shard.layers.start : shard.layers.stop] for own in update)
        if cut := shard.cut(name):
            shrink = shrink[:, :, cut.span] if cut.of_inputs else shrink
            expand = expand if cut.of_inputs else expand[:, cut.span]
        parts[name] = Update(shrink, expand)
    return parts


def _on_host(values: Tensor, dtype: torch.dtype, model: Model) -> Tensor:
    return values.to(dtype).pin_memory() if model.device.type == "cuda" else values.to(dtype)


def _read(place: str, shapes: dict[str, tuple[int, int]], layers: int) -> Adapter:
    config = read_json(fetch(place, ["adapter_config.json"]))
    if problem := unsupported_feature(config):
        raise CheckpointError(problem)
    tensors, found = read_tensors(fetch(place, _FILES)), dict[str, dict[int, Update]]()
    for key in tensors:
        if not (match := _TENSOR.fullmatch(key)) or match[3] not in shapes or int(match[2]) >= layers:
            raise CheckpointError(f"{key} is not supported: only the projections of --model's layers can be adapted.")
        module, layer, part = match.groups()
        shrink, expand = (tensors.get(f"base_model.model.{module}.lora_{side}.weight") for side in "AB")
        if shrink is None or expand is None or not (shrink.dim() and shrink.numel()):
            raise CheckpointError(f"{module} lacks lora_A or lora_B.")
        (outputs, inputs), rank = shapes[part], len(shrink)
        if (shrink.shape, expand.shape) != ((rank, inputs), (outputs, rank)):
            raise CheckpointError(f"{module} does not fit --model, where it is {outputs} by {inputs}.")
        if not (shrink.is_floating_point() and expand.is_floating_point()):
            raise CheckpointError(f"{module} is stored as integers, and quantised adapters are not supported.")
        shrink, expand = shrink.float(), expand.float() * _scale(config, module, rank)
        # Other requests in the step multiply these by zero, which must give zero.
        if not expand.isfinite().all() & shrink.isfinite().all():
            raise CheckpointError(f"{module} holds values that are not finite.")
        found.setdefault(part, {})[int(layer)] = Update(shrink, expand)
    if not found:
        raise CheckpointError("it holds no weights.")
    return {part: _stacked(own, layers, *shapes[part]) for part, own in found.items()}


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    def of_this_module(exceptions: str, usual: float) -> float:
        patterns = (config.get(exceptions) or {}).items()
        return float(next((own for key, own in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), usual))

    try:
        alpha = of_this_module("alpha_pattern", config["lora_alpha"])
        stated_rank = of_this_module("rank_pattern", config.get("r", rank))
    except (KeyError, TypeError, ValueError, AttributeError, re.error):
        raise CheckpointError("adapter_config.json has no valid lora_alpha, r, or patterns for them.") from None
    if stated_rank != rank:
        raise CheckpointError(f"{module} has rank {rank}, but adapter_config.json gives {stated_rank:g}.")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _stacked(by_layer: dict[int, Update], layers: int, outputs: int, inputs: int) -> Update:
    rank = max(len(own.shrink) for own in by_layer.values())
    stack = Update(torch.zeros(layers, rank, inputs), torch.zeros(layers, outputs, rank))
    for layer, (shrink, expand) in by_layer.items():
        stack.shrink[layer, : len(shrink)], stack.expand[layer, :, : len(shrink)] = shrink, expand
    return stack
