"""The adapters on the device, and a model that applies them.

The slots lie side by side, as one adapter of a high rank would. Each token's ranks outside its own slot are zeroed,
so a matrix gains two products however many adapters share the step, and nothing is sorted or gathered.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from testbed.kernels.interface import KernelBackend, Matrix
from testbed.policy.core.output import SchedulerOutput
from testbed.real.lora.reading import Adapter, Update, fused_projections
from testbed.real.models.decoder import Model
from testbed.real.worker.transfers import upload


class AdapterUse(NamedTuple):
    """In one step."""

    # Those that it brings in, with their slots.
    loads: dict[str, int]
    # Of each chunk: its slot or -1, and its tokens.
    slots: list[int]
    tokens: list[int]

    @classmethod
    def of(cls, plan: SchedulerOutput) -> Self:
        slots = [plan.adapter_slots.get(chunk.request.adapter, -1) for chunk in plan.chunks]
        loads = {name: plan.adapter_slots[name] for name in plan.adapter_loads}
        return cls(loads, slots, [chunk.tokens for chunk in plan.chunks])


class AdapterSlots:
    def __init__(self, model: Model, adapters: Mapping[str, Adapter], slots: int) -> None:
        self._adapters, self._device = adapters, model.device
        layers, dtype = model.config.num_layers, model.ops.activation_dtype(model.dtype)
        # Of each projection: its share of each slot, as `[slots, layers, ...]`.
        self._shares: dict[str, Update] = {}
        self._ops = _AdaptedOps(model.ops)
        for name, (inputs, parts) in fused_projections(model.config).items():
            ranks = [
                max((own[part].shrink.shape[1] for own in adapters.values() if part in own), default=0)
                for part in parts
            ]
            if not (width := sum(ranks)):
                continue
            shrink = torch.zeros(layers, slots, width, inputs, dtype=dtype, device=model.device)
            expand = shrink.new_zeros(layers, sum(parts.values()), slots, width)
            rows = expand.permute(2, 0, 1, 3).split(list(parts.values()), dim=2)
            for index, (part, own) in enumerate(zip(parts, shrink.transpose(0, 1).split(ranks, dim=2), strict=True)):
                self._shares[part] = Update(own, rows[index].split(ranks, dim=3)[index])
            for layer, *own in zip(model.layers, shrink.flatten(1, 2), expand.flatten(2), strict=True):
                self._ops.updates[id(getattr(layer, name))] = width, own[0].T, own[1].T
        self._model = model.with_ops(cast(KernelBackend, self._ops))

    def model_for(self, use: AdapterUse) -> Model:
        """The model is for this one step."""
        for name, slot in use.loads.items():
            adapter = self._adapters[name]
            for part, share in self._shares.items():
                shrink, expand = (own[slot].zero_() for own in share)
                if update := adapter.get(part):
                    rank = update.shrink.shape[1]
                    shrink[:, :rank] = update.shrink.to(self._device, non_blocking=True)
                    expand[:, :, :rank] = update.expand.to(self._device, non_blocking=True)
        of_tokens = np.repeat(use.slots, use.tokens)
        self._ops.foreign = upload(of_tokens[:, None, None] != np.arange(max(use.slots) + 1)[:, None], self._device)
        return self._model


class _AdaptedOps:
    """A back end whose `linear` adds the updates."""

    # `[tokens, slots, 1]`, as far as the last slot in use: whether a slot is not the token's.
    foreign: Tensor

    def __init__(self, ops: KernelBackend) -> None:
        self._ops = ops
        # By the identity of a layer's matrix: the ranks in a slot, and the two factors.
        self.updates: dict[int, tuple[int, Tensor, Tensor]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._ops.linear(x, matrix)
        if not (update := self.updates.get(id(matrix))):
            return out
        width, shrink, expand = update
        used = width * self.foreign.shape[1]
        inner = x @ shrink[:, :used]
        inner.view(len(x), -1, width).masked_fill_(self.foreign, 0)
        return out.addmm_(inner, expand[:used])
