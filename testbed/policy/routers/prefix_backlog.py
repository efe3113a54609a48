"""Routing that keeps a conversation on its replica, unless too much waits there."""

from typing import Annotated

from pydantic import Field

from testbed.policy.context import Search
from testbed.policy.routers.base import ReplicaView
from testbed.policy.routers.prefix_aware import PrefixAware


class PrefixBacklog(PrefixAware):
    """The most tokens seen before, less `backlog_weight` for each prompt token that the replica has yet to compute.

    Each request there also counts for `load_tokens`.
    It remembers `memory` pools of prompts for each replica, since `--eviction proven` keeps some for that long.
    """

    reads = "backlog"

    def __init__(
        self,
        backlog_weight: Annotated[float, Field(ge=0, le=1e6), Search(0.005, 0.5, log=True)] = 0.03,
        load_tokens: Annotated[float, Field(gt=0, le=1e12), Search(4, 4096, log=True)] = 30,
        memory: Annotated[float, Field(ge=1, le=1e3), Search(1, 16, log=True)] = 6,
    ) -> None:
        super().__init__(load_tokens)
        self._backlog_weight = backlog_weight
        self._remembered_pools = memory

    def _load_penalty(self, view: ReplicaView) -> float:
        return self._backlog_weight * view.backlog + self._load_tokens * (view.running + view.waiting)
