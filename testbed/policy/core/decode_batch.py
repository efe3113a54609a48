"""The decoding requests at the front of the running list, stepped as one.

Every member computes one token a step, so its progress follows from the step at which it joined. A step
then costs the same however many members there are, and so does a stretch of many steps. A member's own
counters stand still until it leaves, when they are brought up to date.
"""

import heapq
from collections import deque

from testbed.config.engine import EngineConfig
from testbed.policy.core.output import Chunk, DecodeBatchChanges, DecodeSpan, SchedulerOutput
from testbed.policy.kv_cache.manager import KVCacheManager
from testbed.policy.kv_cache.windows import SlidingWindowManager, WindowLedger
from testbed.policy.request import Request

# Each keeps a request that has ended in memory, for up to `max_tokens` steps.
_MAX_STALE_ENDS = 64


class DecodeBatch:
    """Every plan made while it has members must include it; otherwise `disband` comes first."""

    def __init__(self, config: EngineConfig, kv: KVCacheManager, in_flight: deque[SchedulerOutput]) -> None:
        self._kv = kv
        self._pool = pool = kv.pool
        self._in_flight = in_flight
        self._lead = int(config.runs_ahead)
        self._full_groups = config.kv_groups.full
        self._windows = WindowLedger(kv) if isinstance(kv, SlidingWindowManager) else None
        # Each member, with its first step in the cohort.
        self.members: dict[Request, int] = {}
        # Plans share this list for as long as the members stay the same.
        self._listed: list[Request] = []
        # Since it was last served, if the pool is physical. Each that joined has its position.
        self._left: list[Request] = []
        self._joined: dict[Request, int] = {}
        # The step after the last one that it took part in.
        self._next_step = 0
        # The sum of `computed` over members, less `_next_step` for each.
        self._computed_offset = 0
        # Members by the step, modulo the block size, at which they start a new block.
        self._phases: list[dict[Request, None]] = [{} for _ in range(pool.block_size)]
        # The step at which each member samples its last token, soonest first.
        self._ends: list[tuple[int, int, Request]] = []
        # Whether a token has come in since the last plan. Its block gets a key only with the next plan.
        self.has_fresh_tokens = False

    def accepts(self, request: Request) -> bool:
        """Whether a running request is in the rhythm of one token from every step."""
        known = request.length + request.pending
        return (
            known - request.computed == 1
            and request.prompt_tokens < known < request.stop_length
            and request.pending == len(self._in_flight) <= self._lead
            and self._kv.holds_just_enough(request)
        )

    def take_from(self, running: list[Request], step: int) -> None:
        """Takes the decoding requests off the front of a list."""
        joined = 0
        for request in running:
            if not self.accepts(request):
                break
            self.join(request, step)
            joined += 1
        del running[:joined]

    def join(self, request: Request, step: int) -> None:
        self.members[request] = self._next_step = step
        self._listed = []
        if self._pool.physical:
            self._joined[request] = request.computed
        self._computed_offset += request.computed - step
        self._phases[(step - request.computed) % self._pool.block_size][request] = None
        tokens_left = min(request.final_length, request.stop_length) - request.length - request.pending
        heapq.heappush(self._ends, (step + tokens_left - 1, request.admission_order, request))
        if self._windows:
            self._windows.join(request, step)

    def context(self, step: int) -> int:
        """The sum of the lengths that the members attend over in the step being planned."""
        return self._computed_offset + len(self.members) * (step + 1)

    def blocks_needed(self) -> int:
        """The most that the next step takes."""
        blocks = len(self._phases[self._next_step % len(self._phases)]) * self._full_groups
        return blocks + self._windows.most_blocks(self._next_step) if self._windows else blocks

    def serve(self, plan: SchedulerOutput, blocks_taken: int) -> None:
        """Puts the members in a plan. The blocks that they need, less those taken for them, must be free."""
        step, windows = self._next_step, self._windows
        if self._pool.physical:
            plan.decode_batch_changes = self._advance_physically()
            plan.decode_batch = self._listed = self._listed or list(self.members)
        elif blocks := len(self._phases[step % len(self._phases)]) * self._full_groups - blocks_taken:
            self._pool.take(blocks)
        if windows:
            windows.visit(step)
            plan.short = windows.short(step)
        self._next_step = step + 1
        plan.decode_batch_size = plan.decodes = size = len(self.members)
        plan.decode_context = self._computed_offset + size * (step + 1)

    def span(self) -> DecodeSpan | None:
        """The turns until a member's last token comes in, the free blocks run out, or a window needs a visit."""
        step, size, short = self._next_step, len(self.members), (0, 0)
        turns = self._ends[0][0] - step + self._lead
        if self._windows:
            turns, short = min(turns, self._windows.quiet_steps(step)), self._windows.short(step)
        if self._full_groups:
            rounds, spare = divmod(self._pool.free // self._full_groups, size)
            fitting = rounds * len(self._phases)
            while fitting < turns:
                spare -= len(self._phases[(step + fitting) % len(self._phases)])
                if spare < 0:
                    turns = fitting
                fitting += 1
        return DecodeSpan(turns, size, self._computed_offset + size * (step + 1), short) if turns else None

    def skip(self, steps: int) -> None:
        """Takes the blocks for that many steps of the stretch."""
        phases = self._phases
        first = self._next_step % len(phases)
        rounds, rest = divmod(steps, len(phases))
        blocks = rounds * len(self.members) + sum(map(len, phases[first : first + rest]))
        if first + rest > len(phases):
            blocks += sum(map(len, phases[: first + rest - len(phases)]))
        self._pool.take(blocks * self._full_groups)
        self._next_step += steps
        self.has_fresh_tokens = True

    def _advance_physically(self) -> DecodeBatchChanges:
        """One step with real tokens: a block needs an id, and its key must be known at once to others."""
        pool, step = self._pool, self._next_step
        growing = list(self._phases[step % pool.block_size])
        is_new = len(self._joined) == len(self.members)
        changes = DecodeBatchChanges(
            is_new, [] if is_new else self._left, list(self._joined.items()), growing, pool.take(len(growing))
        )
        self._left, self._joined = [], {}
        for request, block_id in zip(growing, changes.new_blocks, strict=True):
            table = request.tables[0]
            table.block_ids.append(block_id)
            table.size += 1
        if self._kv.caching:
            # A key never covers a pending token, so under async scheduling it comes one step later.
            filled_at = step + 1 - len(self._in_flight)
            for request in self._phases[filled_at % pool.block_size]:
                length = request.computed + filled_at - self.members[request]
                pool.register(request.tables[0], request.keys, length // pool.block_size)
        return changes

    def retire(self, plan: SchedulerOutput) -> None:
        """Deals with the members for which `plan`, the newest in flight, samples the last token."""
        while self._ends and self._ends[0][0] <= plan.step:
            _, admission_order, request = heapq.heappop(self._ends)
            if request not in self.members or admission_order != request.admission_order:
                continue
            if request.final_length <= request.stop_length:
                self.leave(request)
            else:
                # The scheduler cannot know of this stop yet, so the request stays for the next plan.
                plan.stopping += (request,)

    def chunks(self) -> list[Chunk]:
        """The members' part of the newest plan."""
        step = self._next_step - 1
        return [Chunk(member, member.computed + step - first, 1, True) for member, first in self.members.items()]

    def chunks_in(self, plan: SchedulerOutput) -> list[Chunk]:
        """The same in order of admission, with those that this plan retired."""
        loose = {chunk.request for chunk in plan.chunks}
        retired = [Chunk(own, own.computed - 1, 1, True) for own in plan.receivers if own not in loose]
        return sorted(self.chunks() + retired, key=lambda chunk: chunk.request.admission_order)

    def unlisted_blocks(self) -> int:
        """Blocks taken for members that their tables do not show yet."""
        size, groups = self._pool.block_size, self._full_groups
        return groups * sum(-(-(c.start + 1) // size) - c.request.tables[0].size for c in self.chunks())

    def leave(self, request: Request) -> None:
        """Brings a member up to date, as if it had been stepped by itself."""
        first_step, self._listed = self.members.pop(request), []
        if self._pool.physical and self._joined.pop(request, None) is None:
            self._left.append(request)
        if not self.members:
            # Entries of those who left early are dropped as steps pass them, which now stops.
            self._ends.clear()
            self._left.clear()
        elif len(self._ends) > 2 * len(self.members) + _MAX_STALE_ENDS:
            self._ends[:] = sorted(entry for entry in self._ends if entry[2] in self.members)
        block_size = self._pool.block_size
        del self._phases[(first_step - request.computed) % block_size][request]
        self._computed_offset -= request.computed - first_step
        received = self._next_step - first_step
        request.computed += received
        for plan in self._in_flight:
            if plan.step >= first_step:
                plan.receivers.append(request)
                request.pending += 1
                received -= 1
        if received:
            request.receive(first_step, received)
        if self._windows:
            self._windows.leave(request)
        self._kv.catch_up(request)
        self._kv.register(request, min(request.computed, request.length - self.has_fresh_tokens))

    def disband(self) -> list[Request]:
        """Returns the former members in order."""
        members = list(self.members)
        for request in members:
            self.leave(request)
        return members
