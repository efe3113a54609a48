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

    # How much it remembers of the prompts sent to a replica, in multiples of that replica's KV pool.
    _remembered_pools: float = 1

    def __init__(
        self, load_tokens: Annotated[float, Field(gt=0, le=1e12), Search(16, 65_536, log=True)] = 1024
    ) -> None:
        self._load_tokens = load_tokens
        self._sent: dict[int, tuple[ReplicaView, PrefixStore]] = {}

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        def cost(view: ReplicaView) -> float:
            cached = self._prompts_sent_to(view).cached_tokens(request.keys, request.prompt_tokens - 1)
            return self._load_penalty(view) - cached

        best = min(replicas, key=cost)
        self._prompts_sent_to(best).store(request.keys, request.prompt_tokens)
        return best

    def _load_penalty(self, view: ReplicaView) -> float:
        """Returns what a replica's load counts against it, in cached tokens."""
        return self._load_tokens * view.load

    def _prompts_sent_to(self, view: ReplicaView) -> PrefixStore:
        known_view, store = self._sent.get(view.id, (None, None))
        # A replica that has restarted has a new view, and an empty cache.
        if store is None or known_view is not view:
            blocks = int(self._remembered_pools * view.config.num_blocks) // max(1, view.config.kv_groups.full)
            store = PrefixStore(blocks, view.config.block_size)
            self._sent[view.id] = view, store
        return store
