"""Routing to where the prompt is probably cached."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from testbed.policy.context import Search
from testbed.policy.prefix_store import PrefixStore
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router


def picture_of(view: ReplicaView, pools: float = 1) -> PrefixStore:
    """An empty store for the prompts sent to a replica, as large as so many of its pools."""
    config = view.config
    return PrefixStore(int(pools * config.num_blocks) // max(1, config.kv_groups.full), config.block_size)


class PrefixAware(Router):
    """The most cached tokens, less `load_tokens` for each unit of the replica's `least-loaded` score.

    Like a real gateway it cannot see the caches, and goes by the prompts that it has sent to each.
    """

    def __init__(
        self, load_tokens: Annotated[float, Field(gt=0, le=1e12), Search(16, 65_536, log=True)] = 1024
    ) -> None:
        self._load_tokens = load_tokens
        self._sent: dict[int, tuple[ReplicaView, PrefixStore]] = {}

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        def cost(view: ReplicaView) -> float:
            cached = self._memory(view).cached_tokens(request.keys, request.prompt_tokens - 1)
            return self._load_tokens * view.load - cached

        best = min(replicas, key=cost)
        self._memory(best).store(request.keys, request.prompt_tokens)
        return best

    def _memory(self, view: ReplicaView) -> PrefixStore:
        known = self._sent.get(view.id)
        if known is None or known[0] is not view:
            known = self._sent[view.id] = view, picture_of(view)
        return known[1]
