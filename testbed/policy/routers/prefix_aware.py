"""Routing to where the prompt is probably cached."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from testbed.policy.context import Search
from testbed.policy.kv_cache.prefix_store import PrefixStore
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router


class PrefixAware(Router):
    """The most cached tokens, less `load_tokens` for each unit of the replica's `least-loaded` score.

    Like a real gateway it cannot see the caches, and goes by the prompts that it has sent to each.
    """

    # How many of a replica's pools of prompts it remembers.
    _pools: float = 1

    def __init__(
        self, load_tokens: Annotated[float, Field(gt=0, le=1e12), Search(16, 65_536, log=True)] = 1024
    ) -> None:
        self._load_tokens = load_tokens
        self._sent: dict[int, tuple[ReplicaView, PrefixStore]] = {}

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        def cost(view: ReplicaView) -> float:
            return self._burden(view) - self._memory(view).cached_tokens(request.keys, request.prompt_tokens - 1)

        best = min(replicas, key=cost)
        self._memory(best).store(request.keys, request.prompt_tokens)
        return best

    def _burden(self, view: ReplicaView) -> float:
        return self._load_tokens * view.load

    def _memory(self, view: ReplicaView) -> PrefixStore:
        known = self._sent.get(view.id)
        if known is None or known[0] is not view:
            blocks = int(self._pools * view.config.num_blocks) // max(1, view.config.kv_groups.full)
            known = self._sent[view.id] = view, PrefixStore(blocks, view.config.block_size)
        return known[1]
