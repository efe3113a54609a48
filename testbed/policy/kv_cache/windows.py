"""Sliding-window attention: groups of layers that release the blocks behind their window."""

import heapq
from collections.abc import Hashable
from typing import NamedTuple

from testbed.config.engine import EngineConfig
from testbed.policy.kv_cache.blocks import BlockPool, BlockTable, Hit
from testbed.policy.kv_cache.keys import BlockKeys, GroupKey
from testbed.policy.kv_cache.manager import KVCacheManager
from testbed.policy.request import NEVER, Request


class _GroupKeys(NamedTuple):
    keys: BlockKeys
    group: int

    def span(self, block: int, block_size: int) -> tuple[Hashable, int]:
        key, end = self.keys.span(block, block_size)
        return GroupKey(self.group, key), end


class SlidingWindowManager(KVCacheManager):
    """A request has one table for each group, the full ones first.

    A windowed group of a decoding request gives up a block just when it needs a new one, so its share of
    the pool stays constant. That is at most one block more than vLLM's. A block that leaves the window
    stays cached if another request could hit it.
    """

    def __init__(self, config: EngineConfig, pool: BlockPool) -> None:
        super().__init__(config, pool)
        self.groups = config.kv_groups
        self._budget = config.max_num_batched_tokens
        self._decode_blocks = self.groups.window_blocks(1, self.block_size)

    def lookup(self, request: Request, reserved: int, restored: int) -> tuple[int, int, list[tuple[int, Hit]]]:
        """A full group must hit every block of the prefix, and a windowed one only its last window."""
        groups, pool = self.groups, self.pool
        keys = [_GroupKeys(request.keys, group) for group in range(groups.full + groups.windowed)]
        reach = self._decode_blocks - 1
        blocks, agreed = (request.length - 1) // self.block_size * (self.caching or request.has_siblings), -1
        while agreed != blocks:
            agreed = blocks
            for own in keys:
                blocks = pool.last_cached_window(own, blocks, NEVER if own.group < groups.full else reach)
        starts = [0] * groups.full + [max(0, blocks - reach)] * groups.windowed
        hits = [(start, pool.lookup(own, blocks, start)) for own, start in zip(keys, starts, strict=True)]
        if restored > blocks * self.block_size:
            starts[-1] = max(0, (restored - groups.window + 1) // self.block_size)
            hits[groups.full :] = [(starts[-1], [])] * groups.windowed
        needed = groups.full * -(-max(request.length, reserved) // self.block_size)
        to_end = -(-request.length // self.block_size) - starts[-1]
        needed += groups.windowed * min(to_end, groups.window_blocks(self._budget, self.block_size))
        return blocks * self.block_size, needed - sum(pool.held_blocks(hit, start) for start, hit in hits), hits

    def admit(self, request: Request, hit: list[tuple[int, Hit]], tokens: int, reserved: int) -> None:
        request.tables = [BlockTable(start, start, start) for start, _ in hit]
        for table, (_, runs) in zip(request.tables, hit, strict=True):
            self.pool.adopt(table, runs)
        self.pool.admitted(request.id)
        self.grow(request, tokens)
        for table in request.tables[: self.groups.full]:
            self.pool.grow(table, max(0, -(-reserved // self.block_size) - table.size))

    def trim(self, request: Request, tokens: int) -> None:
        self._slide(request, request.computed, request.computed + tokens)

    def missing(self, request: Request, tokens: int) -> int:
        end = -(-(request.computed + tokens) // self.block_size)
        return sum(max(0, end - table.size) for table in request.tables)

    def grow(self, request: Request, tokens: int) -> None:
        end = -(-(request.computed + tokens) // self.block_size)
        for table in request.tables:
            self.pool.grow(table, max(0, end - table.size))

    def register(self, request: Request, tokens: int) -> None:
        if self.caching or request.has_siblings:
            for group, table in enumerate(request.tables):
                self.pool.register(table, _GroupKeys(request.keys, group), tokens // self.block_size)

    def holds_just_enough(self, request: Request) -> bool:
        last = request.tables[-1]
        within_window = last.size - last.first <= self._decode_blocks
        return within_window and not self.pool.physical and super().holds_just_enough(request)

    def catch_up(self, request: Request) -> None:
        for table in request.tables[: self.groups.full]:
            table.size = -(-request.computed // self.block_size)
        self.decode_to(request, request.computed)

    def decode_to(self, request: Request, computed: int) -> None:
        """Moves only the windowed groups to where decoding up to `computed` tokens leaves them."""
        if self.caching and not self.turns_in_place(request):
            # A block that others could hit must have its key before it leaves the window.
            for group, table in list(enumerate(request.tables))[self.groups.full :]:
                behind = -(-computed // self.block_size) - self._decode_blocks
                self.pool.register(table, _GroupKeys(request.keys, group), behind)
        self._slide(request, computed - 1, computed)
        for table in request.tables[self.groups.full :]:
            self.pool.grow(table, -(-computed // self.block_size) - table.size)

    def turns_in_place(self, request: Request) -> bool:
        """Whether further decoding leaves no trace in the pool: each block given up is taken straight back."""
        last = request.tables[-1]
        private = not self.caching or request.keys.span(last.first, self.block_size)[0] is request.keys
        return private and last.size - last.first == self._decode_blocks

    def _slide(self, request: Request, start: int, end: int) -> None:
        """Releases what a step that computes tokens `start` to `end` does not attend to."""
        first = min(
            (start - self.groups.window + 1) // self.block_size, -(-end // self.block_size) - self._decode_blocks
        )
        for group in range(self.groups.full, len(request.tables)):
            if first > request.tables[group].first:
                self.pool.slide(request.tables[group], first, private_key=GroupKey(group, request.keys))


class WindowLedger:
    """The cohort's account of its members' windows.

    A member that turns in place costs nothing. Any other is visited at each step where it starts a block,
    and at the step where its context fills the window.
    """

    def __init__(self, kv: SlidingWindowManager) -> None:
        self._kv = kv
        # Each member's context in any step, less the number of that step.
        self._offsets: dict[Request, int] = {}
        self._short: set[Request] = set()
        self._short_offset = 0
        self._visits: list[tuple[int, int, Request]] = []

    def join(self, request: Request, step: int) -> None:
        offset = self._offsets[request] = request.computed + 1 - step
        if offset + step < self._kv.groups.window:
            self._short.add(request)
            self._short_offset += offset
        self._book(request, step)

    def leave(self, request: Request) -> None:
        self._outgrow(request)
        del self._offsets[request]
        if not self._offsets:
            self._visits.clear()

    def short(self, step: int) -> tuple[int, int]:
        """How many members have a context shorter than the window in a step, and the sum of those contexts."""
        return len(self._short), self._short_offset + len(self._short) * step

    def quiet_steps(self, step: int) -> int:
        """How many steps, from `step` on, need no visit."""
        return self._visits[0][0] - step if self._visits else NEVER

    def most_blocks(self, step: int) -> int:
        """A bound on the blocks that a step's visits take."""
        return 0 if self.quiet_steps(step) else len(self._visits) * self._kv.groups.windowed

    def visit(self, step: int) -> None:
        while not self.quiet_steps(step):
            request = heapq.heappop(self._visits)[-1]
            if request in self._offsets:
                context = self._offsets[request] + step
                if context >= self._kv.groups.window:
                    self._outgrow(request)
                self._kv.decode_to(request, context)
                self._book(request, step + 1)

    def _book(self, request: Request, step: int) -> None:
        context = self._offsets[request] + step
        wait = NEVER if self._kv.turns_in_place(request) else (1 - context) % self._kv.block_size
        if request in self._short:
            wait = min(wait, self._kv.groups.window - context)
        if wait < NEVER:
            heapq.heappush(self._visits, (step + wait, request.admission_order, request))

    def _outgrow(self, request: Request) -> None:
        if request in self._short:
            self._short.remove(request)
            self._short_offset -= self._offsets[request]
