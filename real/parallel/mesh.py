"""The collectives between an engine's devices: NCCL's on GPUs, and Gloo's on CPUs.

The groups are our own and not torch's global one, so a process may hold several engines. Only tensors travel.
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
    """A `layer` group joins the parts of one stage, and a `line` group the same part of every stage."""

    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.shard, self._device = shard, device
        self._tp_group: Any = None
        self._pp_group: Any = None

    def join(self, store: distributed.Store, host: str) -> None:
        """Returns once all ranks have. `host` is the address that this one listens on."""
        shard = self.shard
        if shard.tp_size > 1:
            self._tp_group = self._group(
                distributed.PrefixStore(f"layer {shard.pp_rank}", store), host, shard.tp_rank, shard.tp_size
            )
        if shard.pp_size > 1:
            self._pp_group = self._group(
                distributed.PrefixStore(f"line {shard.tp_rank}", store), host, shard.pp_rank, shard.pp_size
            )

    def abort(self) -> None:
        """From any thread. A GPU would wait for a dead peer for good, whereas Gloo sees its connection break."""
        for group in filter(None, (self._tp_group, self._pp_group)) if self._device.type == "cuda" else ():
            group.abort()

    def sum(self, x: Tensor) -> Tensor:
        """Over a layer's parts, in place."""
        if self._tp_group:
            self._tp_group.allreduce([x]).wait()
        return x

    def share(self, x: Tensor) -> Tensor:
        """Gives every part the first one's values, in place."""
        if self._tp_group:
            self._tp_group.broadcast([x], distributed.BroadcastOptions()).wait()
        return x

    def gather(self, x: Tensor) -> list[Tensor]:
        """The first part gets those of all, and the others none."""
        if not self._tp_group:
            return [x]
        parts = [torch.empty_like(x) for _ in range(0 if self.shard.tp_rank else self.shard.tp_size)]
        self._tp_group.gather([parts] if parts else [], [x], distributed.GatherOptions()).wait()
        return parts

    def hand_on(self, x: Tensor) -> None:
        self._pp_group.send([x], self.shard.pp_rank + 1, 0).wait()

    def take_over(self, x: Tensor) -> Tensor:
        self._pp_group.recv([x], self.shard.pp_rank - 1, 0).wait()
        return x

    def _group(self, store: distributed.Store, host: str, rank: int, size: int) -> Any:
        kind: Any = getattr(distributed, "ProcessGroupNCCL" if self._device.type == "cuda" else "ProcessGroupGloo")
        if self._device.type == "cuda":
            if host == LOOPBACK:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = kind.Options()
        else:
            options = kind._Options()
            options._devices = [kind.create_device(hostname=host)]
        options._timeout = TIMEOUT
        return kind(store, rank, size, options)
