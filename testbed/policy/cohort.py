"""The decoding requests at the front of the running list, stepped as one.

Every member computes one token a step, so its progress follows from the step at which it joined. A step
then costs the same however many members there are, and so does a stretch of many steps. A member's own
counters stand still until it leaves, when they are brought up to date.
"""

import heapq
from collections import deque

from testbed.policy.blocks import BlockPool
from testbed.policy.plan import Chunk, Plan
from testbed.policy.request import Request


class Cohort:
    """Every plan made while it has members must include it; otherwise `disband` comes first."""

    def __init__(self, pool: BlockPool, in_flight: deque[Plan], caching: bool) -> None:
        self._pool = pool
        self._in_flight = in_flight
        self._caching = caching
        # Each member, with its first step in the cohort.
        self.members: dict[Request, int] = {}
        # The step after the last one that it took part in.
        self._next_step = 0
        # The sum of `computed` over members, less `_next_step` for each.
        self._computed_offset = 0
        # Members by the step, modulo the block size, at which they start a new block.
        self._phases: list[dict[Request, None]] = [{} for _ in range(pool.block_size)]
        # The step at which each member samples its last token, soonest first.
        self._ends: list[tuple[int, int, Request]] = []
        # Whether a token has come in since the last plan. Its block gets a key only with the next plan.
        self.fresh_tokens = False

    def accepts(self, request: Request) -> bool:
        """Whether a running request is in the rhythm of one token from every step."""
        known = request.length + request.pending
        return (
            known - request.computed == 1
            and request.prompt_tokens < known < request.stop_length
            and request.pending == len(self._in_flight)
            and request.blocks.size == -(-request.computed // self._pool.block_size)
        )

    def join(self, request: Request, step: int) -> None:
        self.members[request] = self._next_step = step
        self._computed_offset += request.computed - step
        self._phases[(step - request.computed) % self._pool.block_size][request] = None
        tokens_left = min(request.final_length, request.stop_length) - request.length - request.pending
        heapq.heappush(self._ends, (step + tokens_left - 1, request.admission_order, request))

    @property
    def context(self) -> int:
        """The sum of the lengths that members attend over in their next step."""
        return self._computed_offset + len(self.members) * (self._next_step + 1)

    @property
    def steps_to_first_end(self) -> int:
        """How many steps it takes until some member has sampled its last token."""
        return self._ends[0][0] - self._next_step + 1

    def blocks_for(self, steps: int) -> int:
        """New blocks that the next `steps` steps take."""
        phases = self._phases
        first = self._next_step % len(phases)
        if steps == 1:
            return len(phases[first])
        rounds, rest = divmod(steps, len(phases))
        window = phases[first : first + rest] + phases[: max(0, first + rest - len(phases))]
        return rounds * len(self.members) + sum(map(len, window))

    def steps_that_fit(self, at_most: int) -> int:
        """How many steps the free blocks last."""
        free, block_size = self._pool.free, self._pool.block_size
        rounds, spare = divmod(free, len(self.members))
        steps = rounds * block_size
        while steps < at_most:
            spare -= len(self._phases[(self._next_step + steps) % block_size])
            if spare < 0:
                return steps
            steps += 1
        return at_most

    def advance(self, steps: int) -> None:
        """Takes the blocks for `steps` steps, which the caller has checked are free."""
        if self._pool.physical:
            self._advance_physically()
        elif blocks := self.blocks_for(steps):
            self._pool.take(blocks)
        self._next_step += steps

    def _advance_physically(self) -> None:
        """One step with real tokens: a block needs an id, and its key must be known at once to others."""
        pool, step = self._pool, self._next_step
        for request in self._phases[step % pool.block_size]:
            pool.grow(request.blocks, 1)
        if self._caching:
            # A key never covers a pending token, so under async scheduling it comes one step later.
            filled_at = step + 1 - len(self._in_flight)
            for request in self._phases[filled_at % pool.block_size]:
                length = request.computed + filled_at - self.members[request]
                pool.register(request.blocks, request.keys, length // pool.block_size)

    def retire(self, plan: Plan) -> None:
        """Deals with the members for which `plan`, the newest in flight, samples the last token."""
        while self._ends and self._ends[0][0] <= plan.step:
            request = heapq.heappop(self._ends)[-1]
            if request not in self.members:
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

    def unlisted_blocks(self) -> int:
        """Blocks taken for members that their tables do not show yet."""
        block_size = self._pool.block_size
        return sum(-(-(c.start + 1) // block_size) - c.request.blocks.size for c in self.chunks())

    def leave(self, request: Request) -> None:
        """Brings a member up to date, as if it had been stepped by itself."""
        first_step = self.members.pop(request)
        if not self.members:
            # Entries of those who left early are dropped as steps pass them, which now stops.
            self._ends.clear()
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
        request.blocks.size = -(-request.computed // block_size)
        if self._caching:
            keyed_tokens = min(request.computed, request.length - self.fresh_tokens)
            self._pool.register(request.blocks, request.keys, keyed_tokens // block_size)

    def disband(self) -> list[Request]:
        """Returns the former members in order."""
        members = list(self.members)
        for request in members:
            self.leave(request)
        return members
