"""The collectives between an engine's devices: NCCL's on GPUs, and Gloo's on CPUs.

The groups are private ones and not torch's global one, so a process may hold several engines. Only tensors travel.
"""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from testbed.real.models.shard import Shard

# A rank that dies is noticed at once, by its connection. This is for one that hangs.
TIMEOUT = timedelta(minutes=10)
LOOPBACK = "127.0.0.1"


class Mesh:
    """One rank's process groups. The TP group joins the ranks of one stage, and the PP group one rank of each stage."""

    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.shard = shard
        self._device = device
        self._tp_group: Any = None
        self._pp_group: Any = None

    def join(self, store: distributed.Store, host: str) -> None:
        """Creates the groups, and returns once all ranks have. `host` is the address that this one listens on."""
        shard = self.shard
        if shard.tp_size > 1:
            tp_store = distributed.PrefixStore(f"tp {shard.pp_rank}", store)
            self._tp_group = self._new_group(tp_store, host, shard.tp_rank, shard.tp_size)
        if shard.pp_size > 1:
            pp_store = distributed.PrefixStore(f"pp {shard.tp_rank}", store)
            self._pp_group = self._new_group(pp_store, host, shard.pp_rank, shard.pp_size)

    def abort(self) -> None:
        """Ends any collective that is waiting. Any thread may call it."""
        # A GPU would wait for a dead peer for good, whereas Gloo sees its connection break.
        if self._device.type != "cuda":
            return
        for group in (self._tp_group, self._pp_group):
            if group:
                group.abort()

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums over the TP group, in place."""
        if self._tp_group:
            self._tp_group.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Gives the whole TP group its first rank's values, in place."""
        if self._tp_group:
            self._tp_group.broadcast([x], distributed.BroadcastOptions()).wait()
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """Returns the TP group's tensors on its first rank, and none on the others."""
        if not self._tp_group:
            return [x]
        if self.shard.tp_rank:
            self._tp_group.gather([], [x], distributed.GatherOptions()).wait()
            return []
        gathered = [torch.empty_like(x) for _ in range(self.shard.tp_size)]
        self._tp_group.gather([gathered], [x], distributed.GatherOptions()).wait()
        return gathered

    def send_to_next_stage(self, x: Tensor) -> None:
        self._pp_group.send([x], self.shard.pp_rank + 1, 0).wait()

    def recv_from_previous_stage(self, out: Tensor) -> Tensor:
        self._pp_group.recv([out], self.shard.pp_rank - 1, 0).wait()
        return out

    def _new_group(self, store: distributed.Store, host: str, rank: int, size: int) -> Any:
        group_class: Any
        if self._device.type == "cuda":
            if host == LOOPBACK:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            group_class = distributed.ProcessGroupNCCL
            options = group_class.Options()
        else:
            group_class = distributed.ProcessGroupGloo
            options = group_class._Options()
            options._devices = [group_class.create_device(hostname=host)]
        options._timeout = TIMEOUT
        return group_class(store, rank, size, options)
