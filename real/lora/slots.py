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
from testbed.real.lora.reading import Adapter, LoraWeights, fused_matrices
from testbed.real.models.attention.base import FusedMatrix
from testbed.real.models.decoder import Model
from testbed.real.worker.transfers import upload, upload_tensor


class AdapterUse(NamedTuple):
    """The adapters that one step uses."""

    # The adapters that it loads, with their slots.
    loads: dict[str, int]
    # Of each chunk: its slot or -1, and its tokens.
    slots: list[int]
    tokens: list[int]

    @classmethod
    def of(cls, plan: SchedulerOutput) -> Self:
        slots = [plan.adapter_slots.get(chunk.request.adapter, -1) for chunk in plan.chunks]
        loads = {name: plan.adapter_slots[name] for name in plan.adapter_loads}
        return cls(loads, slots, [chunk.tokens for chunk in plan.chunks])


class _MatrixUpdate(NamedTuple):
    """What all slots add to one matrix of one layer: `x @ shrink @ expand`."""

    ranks_per_slot: int
    shrink: Tensor
    expand: Tensor


class AdapterSlots:
    """Room on the device for `slots` adapters at a time. Each slot fits the highest rank of any adapter."""

    def __init__(self, model: Model, adapters: Mapping[str, Adapter], slots: int) -> None:
        self._adapters = adapters
        self._device = model.device
        # Views of each projection's share of each slot, as `[slots, layers, ...]`.
        self._views: dict[str, LoraWeights] = {}
        self._ops = _AdaptedOps(model.ops)
        for name, matrix in fused_matrices(model.config).items():
            self._allocate(model, name, matrix, slots)
        self._model = model.with_ops(cast(KernelBackend, self._ops))

    def model_for(self, use: AdapterUse) -> Model:
        """Loads the step's new adapters, and returns a model that is valid for this one step."""
        for name, slot in use.loads.items():
            self._load(self._adapters[name], slot)
        token_slots = np.repeat(use.slots, use.tokens)
        used_slots = np.arange(max(use.slots) + 1)
        self._ops.is_other_slot = upload(token_slots[:, None, None] != used_slots[:, None], self._device)
        return self._model

    def _allocate(self, model: Model, name: str, matrix: FusedMatrix, num_slots: int) -> None:
        """Allocates the slots for one matrix of every layer, unless no adapter updates it."""
        projections = matrix.outputs_by_projection
        ranks = [self._max_rank(projection) for projection in projections]
        ranks_per_slot = sum(ranks)
        if not ranks_per_slot:
            return
        num_layers = model.config.num_layers
        dtype = model.ops.activation_dtype(model.dtype)
        shrink = torch.zeros(num_layers, num_slots, ranks_per_slot, matrix.inputs, dtype=dtype, device=model.device)
        expand = shrink.new_zeros(num_layers, sum(projections.values()), num_slots, ranks_per_slot)
        # `expand` is block diagonal: a projection's outputs read only that projection's ranks.
        shrink_views = shrink.transpose(0, 1).split(ranks, dim=2)
        expand_rows = expand.permute(2, 0, 1, 3).split(list(projections.values()), dim=2)
        for index, projection in enumerate(projections):
            expand_view = expand_rows[index].split(ranks, dim=3)[index]
            self._views[projection] = LoraWeights(shrink_views[index], expand_view)
        by_layer = zip(shrink.flatten(1, 2), expand.flatten(2), strict=True)
        for layer, (layer_shrink, layer_expand) in enumerate(by_layer):
            update = _MatrixUpdate(ranks_per_slot, layer_shrink.T, layer_expand.T)
            self._ops.updates[id(model.matrix(layer, name))] = update

    def _max_rank(self, projection: str) -> int:
        adapters = [adapter for adapter in self._adapters.values() if projection in adapter]
        return max((adapter[projection].shrink.shape[1] for adapter in adapters), default=0)

    def _load(self, adapter: Adapter, slot: int) -> None:
        for projection, view in self._views.items():
            shrink = view.shrink[slot].zero_()
            expand = view.expand[slot].zero_()
            if weights := adapter.get(projection):
                rank = weights.shrink.shape[1]
                shrink[:, :rank] = upload_tensor(weights.shrink, self._device)
                expand[:, :, :rank] = upload_tensor(weights.expand, self._device)


class _AdaptedOps:
    """A kernel back end whose `linear` adds the updates."""

    # `[tokens, slots, 1]`, as far as the last slot in use: whether a slot is not the token's.
    is_other_slot: Tensor

    def __init__(self, ops: KernelBackend) -> None:
        self._ops = ops
        # By the identity of a layer's matrix.
        self.updates: dict[int, _MatrixUpdate] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = self._ops.linear(x, matrix)
        update = self.updates.get(id(matrix))
        if update is None:
            return out
        ranks_per_slot, shrink, expand = update
        used_ranks = ranks_per_slot * self.is_other_slot.shape[1]
        shrunk = x @ shrink[:, :used_ranks]
        shrunk.view(len(x), -1, ranks_per_slot).masked_fill_(self.is_other_slot, 0)
        return out.addmm_(shrunk, expand[:used_ranks])
