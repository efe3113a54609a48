"""The `cache_aware` policy of vllm-router 0.1.17 and of sglang-router 0.3.2. Parameters are named as their flags."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field

from testbed.policy.context import PolicyContext, Search
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView, Router
from testbed.policy.routers.prompt_history import Match, PromptHistory, prompt_spans

Share = Annotated[float, Field(ge=0, le=1), Search(0.05, 0.95)]
Gap = Annotated[int, Field(ge=0, le=10**9), Search(1, 256, log=True)]
Ratio = Annotated[float, Field(ge=1, le=1e9), Search(1, 4)]
Positive = Annotated[int, Field(ge=1, le=10**15)]


class CacheAware(Router):
    """vllm-router's rule: the longest match, if that is over `cache_threshold` of the prompt, or the fewest requests.

    It ignores matches while the most and the fewest requests differ by more than both balance thresholds.
    Every `eviction_interval_secs`, it cuts what it remembers of each replica's prompts to `max_tree_size` characters.
    """

    # Its tree holds each token's id in hexadecimal.
    _characters_per_token = 8

    def __init__(
        self,
        context: PolicyContext,
        cache_threshold: Share = 0.3,
        balance_abs_threshold: Gap = 64,
        balance_rel_threshold: Ratio = 1.5,
        eviction_interval_secs: Positive = 120,
        max_tree_size: Positive = 2**25,
    ) -> None:
        self._block_size = context.config.block_size
        self._cache_threshold = cache_threshold
        self._balance_abs_threshold = balance_abs_threshold
        self._balance_rel_threshold = balance_rel_threshold
        self._eviction_interval_ns = eviction_interval_secs * 10**9
        self._max_tree_tokens = max_tree_size / self._characters_per_token
        # By id, since a gateway knows a server by its address and keeps its history over a restart.
        self._histories: defaultdict[int, PromptHistory] = defaultdict(PromptHistory)
        self._past_intervals = 0
        self._num_routed = 0

    def route(self, request: Request, replicas: Sequence[ReplicaView]) -> ReplicaView:
        self._evict_if_due(request.arrival_ns)
        spans = prompt_spans(request, self._block_size)
        requests = [view.running + view.waiting for view in replicas]
        fewest = min(requests)
        chosen = replicas[requests.index(fewest)]
        if spans and self._is_balanced(fewest, max(requests)):
            histories = self._histories
            first_key = spans[0].key
            # Most replicas have never been sent even the start of a prompt.
            matches = {
                view: history.match(spans) for view in replicas if first_key in (history := histories[view.id]).spans
            }
            longest = max([match.tokens for match in matches.values()], default=0)
            if longest > self._cache_threshold * request.prompt_tokens:
                chosen = self._break_tie({view: match for view, match in matches.items() if match.tokens == longest})
        self._num_routed += 1
        self._histories[chosen.id].add(spans, self._num_routed)
        return chosen

    def _is_balanced(self, fewest: int, most: int) -> bool:
        return most - fewest <= self._balance_abs_threshold or most <= fewest * self._balance_rel_threshold

    def _break_tie(self, matches: Mapping[ReplicaView, Match]) -> ReplicaView:
        """Returns one of the replicas that have the longest match."""
        return min(matches, key=_requests_at)

    def _evict_if_due(self, now_ns: int) -> None:
        intervals = now_ns // self._eviction_interval_ns
        if intervals > self._past_intervals:
            self._past_intervals = intervals
            for history in self._histories.values():
                history.shrink(self._max_tree_tokens)


class SglangCacheAware(CacheAware):
    """SGLang's rule: as `cache-aware`, but of equal matches it takes the replica that was sent the prefix first.

    So a popular prefix stays on one replica until the balance thresholds are passed.
    """

    # Its tree holds text, and English has about so many.
    _characters_per_token = 4

    def __init__(
        self,
        context: PolicyContext,
        cache_threshold: Share = 0.3,
        balance_abs_threshold: Gap = 64,
        balance_rel_threshold: Ratio = 1.5,
        eviction_interval_secs: Positive = 60,
        max_tree_size: Positive = 2**26,
    ) -> None:
        thresholds = cache_threshold, balance_abs_threshold, balance_rel_threshold
        super().__init__(context, *thresholds, eviction_interval_secs, max_tree_size)

    def _break_tie(self, matches: Mapping[ReplicaView, Match]) -> ReplicaView:
        return min(matches, key=lambda view: matches[view].first_sent)


def _requests_at(view: ReplicaView) -> int:
    return view.running + view.waiting
