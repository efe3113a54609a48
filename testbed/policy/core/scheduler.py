"""The one scheduler that both back ends run: vLLM V1's mechanism, with its choices left to policies."""

from collections import Counter, deque
from operator import attrgetter

from testbed.config.engine import EngineConfig
from testbed.policy.core.decode_batch import DecodeBatch
from testbed.policy.core.forks import copy_on_write, forked_tokens
from testbed.policy.core.output import Chunk, DecodeSpan, ModelRunnerOutput, SchedulerOutput
from testbed.policy.core.speculation import draft_count, settle_drafts
from testbed.policy.core.waiting import Waiting
from testbed.policy.kv_cache.blocks import BlockPool
from testbed.policy.kv_cache.manager import KVCacheManager
from testbed.policy.kv_cache.offload import Offload, Tier
from testbed.policy.kv_cache.windows import SlidingWindowManager
from testbed.policy.plugins.guard import Guard, idle_engine_error
from testbed.policy.plugins.registry import Policies
from testbed.policy.predictor import Batch
from testbed.policy.preemption.latest import Latest
from testbed.policy.request import FinishReason, Request
from testbed.policy.view import SchedulerView

_batch_order = attrgetter("admission_order")


class Scheduler(SchedulerView):
    """Plans steps within a token budget and a block pool. It has no clock: time is passed in.

    In each turn a back end adds and aborts requests, calls `next_plan` until there is none, runs the
    oldest plan in flight and calls `complete`. Every plan must be run, in order, even if its requests
    have been aborted, because later plans may hit the blocks that it fills.
    """

    def __init__(
        self,
        config: EngineConfig,
        policies: Policies,
        *,
        physical: bool = False,
        tier: Tier | None = None,
        tally: Counter[str] | None = None,
    ) -> None:
        """With `physical`, blocks have ids, and others may hit a request's output while it runs.

        `tally` counts the tokens that are swapped out, and those loaded from `tier`.
        """
        self.config = config
        self.pool = BlockPool(config.num_blocks, config.block_size, policies.eviction, physical)
        self.in_flight: deque[SchedulerOutput] = deque()
        self.running = {}
        # Requests that have ended, and whose blocks another replica has yet to read.
        self.held: set[Request] = set()
        # Requests in `running` that sit out until their KV has come from another replica.
        self._receiving: set[Request] = set()
        self._new_pulls: list[tuple[Request, int]] = []
        self.step = self.now_ns = self.budget = self.num_waiting = 0
        self._depth = config.max_plans_in_flight
        self._lead = int(config.runs_ahead)
        self._kv = (SlidingWindowManager if config.kv_groups.windowed else KVCacheManager)(config, self.pool)
        # Then a full pool need not disband the cohort, which is what keeps overload cheap to simulate.
        self._preempts_from_the_back = type(policies.preemption) is Latest and not (
            physical or config.kv_groups.windowed or config.kv_groups.full > 1
        )
        self._policies = policies
        self._waiting = Waiting(policies.scheduler, config.max_loras)
        self._gate, self._queue = self._waiting.gate, self._waiting.queue
        self._offload = Offload(config, tier, Counter() if tally is None else tally)
        self._gathers = self._queue.skips_steps and policies.chunking.skips_steps and not config.draft_tokens
        # The running list is the cohort and then `_loose`, less those that await their last token or their KV.
        self._decode_batch = DecodeBatch(config, self._kv, self.in_flight)
        self._unbatched: list[Request] = []
        self._arrivals = self._admissions = self._preemptions = 0
        # The last plan admitted nobody, and nothing has happened since that could change that.
        self._admission_blocked = False
        self._plan = SchedulerOutput(0)
        for policy in policies:
            if isinstance(policy, Guard):
                policy.where = lambda: f"step {self.step}"

    @property
    def kv_usage(self) -> float:
        return 1 - self.pool.free / self.config.num_blocks

    @property
    def load(self) -> tuple[int, int, int, int]:
        """Requests running, requests waiting, blocks held, and preemptions so far."""
        return len(self.running), self.num_waiting, self.config.num_blocks - self.pool.free, self._preemptions

    @property
    def backlog(self) -> int:
        return self._waiting.backlog(self, self._unbatched)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.num_waiting or self.in_flight)

    def cached_tokens(self, request: Request) -> int:
        return self._kv.lookup(request, 0, 0)[0]

    def planned(self) -> Batch:
        contexts = [r.computed + 1 for r in self._unbatched if r.uncomputed <= 1 and r.computed >= r.prompt_tokens]
        pieces = [c for c in self._plan.chunks if c.tokens > 1 + c.drafts or c.start < c.request.prompt_tokens]
        context = self._decode_batch.context(self.step) + sum(contexts)
        return Batch(
            len(self._decode_batch.members) + len(contexts), context, tuple((c.start, c.tokens) for c in pieces)
        )

    def add(self, request: Request, now_ns: int) -> bool:
        """Queues a request. Returns False, and marks it rejected, if its prompt can never be served."""
        if request.arrival_ns < 0:
            request.arrival_ns = now_ns
        if not 0 < request.prompt_tokens < self.config.max_model_len:
            request.finish_reason, request.finish_ns = FinishReason.REJECTED, now_ns
            return False
        request.final_length = min(request.prompt_tokens + request.max_tokens, self.config.max_model_len)
        request.arrival_order = self._arrivals
        self._arrivals += 1
        self._enqueue(request)
        return True

    def abort(self, request: Request, now_ns: int) -> None:
        """Ends an unfinished request at once. Tokens still in flight for it are dropped."""
        self._finish(request, FinishReason.ABORT, now_ns)

    def free_held_blocks(self, request: Request) -> None:
        """Releases the blocks of a request in `held`."""
        self.held.remove(request)
        self._kv.release(request)
        self._admission_blocked = False

    def take_pulls(self) -> list[tuple[Request, int]]:
        """The requests admitted with remote KV since the last call, each with the tokens that it found cached."""
        pulls, self._new_pulls = self._new_pulls, []
        return pulls

    def receive_kv(self, request: Request) -> None:
        """A request's remote KV has arrived. It joins the running list at the end."""
        self._receiving.remove(request)
        del self.running[request]
        self._seat(request)
        self._unbatched.append(request)
        self._kv.register(request, request.computed)
        self._admission_blocked = False

    def schedule(self, now_ns: int) -> SchedulerOutput:
        """Plans the next step. A plan with no tokens is not in flight, and needs no completing."""
        self.now_ns = now_ns
        self.budget = self.config.max_num_batched_tokens
        plan = self._plan = SchedulerOutput(self.step)
        if self._queue.prefills_first(self):
            self._serve_loose(plan, [r for r in self._unbatched if r.uncomputed > 1 or r.computed < r.prompt_tokens])
            self._admit(plan)
        if not plan.chunks:
            if len(self.in_flight) <= self._lead:
                self._serve_decode_batch(plan)
            if self._unbatched:
                self._serve_loose(plan, self._unbatched.copy())
            if self.num_waiting:
                self._admit(plan)
        if plan.chunks and not plan.decode_batch_size:
            self._disband()
        self._launch(plan)
        return plan

    def next_plan(self, now_ns: int) -> SchedulerOutput | None:
        """A new plan to run, or None if the back end should complete one or wait for a request."""
        while len(self.in_flight) < self._depth and (self.running or self.num_waiting):
            plan = self.schedule(now_ns)
            if plan.tokens:
                return plan
            if self.in_flight or not plan.preempted:
                break
        return None

    def batch(self, plan: SchedulerOutput) -> list[Chunk]:
        """Every chunk of the plan that `schedule` has just returned, the cohort's first."""
        return self._decode_batch.part_of(plan) + plan.chunks if plan.decode_batch_size else plan.chunks

    def update_from_output(self, plan: SchedulerOutput, outcome: ModelRunnerOutput, now_ns: int) -> list[Request]:
        """Takes in the tokens of the oldest plan in flight. Returns the requests that they finish."""
        decode_batch = self._decode_batch
        if plan.stopping or outcome.stopped:
            for request in (*plan.stopping, *outcome.stopped):
                if request in decode_batch.members:
                    decode_batch.leave(request)
        self.in_flight.popleft()
        decode_batch.fresh_tokens = True
        if len(plan.receivers) > 1:
            plan.receivers.sort(key=_batch_order)
        if plan.drafts:
            settle_drafts(plan, outcome, self.running)
        finished = []
        for request in plan.receivers:
            if request.finish_reason:
                continue
            if request in self.running:
                self._kv.register(request, request.length)
            else:
                self._admission_blocked = False
            request.pending -= 1
            request.receive(plan.step, 1)
            if request.length >= request.stop_length or request in outcome.stopped:
                self._finish(request, FinishReason.STOP, now_ns)
            elif request.length >= request.final_length:
                self._finish(request, FinishReason.LENGTH, now_ns)
            else:
                continue
            finished.append(request)
        return finished

    def repeats(self) -> DecodeSpan | None:
        """The turns of planning and then completing that would do nothing but decode the same requests.

        It holds until a request is added or aborted.
        """
        if len(self.in_flight) != self._lead or (self.num_waiting and not self._admission_blocked):
            return None
        # Another replica may add to a shared tier at any time.
        if self._offload.copies or (self.num_waiting and self._offload.tier):
            return None
        for plan in self.in_flight:
            if plan.receivers or plan.chunks or plan.stopping:
                return None
        if self._unbatched:
            self._gather()
        if (
            self._unbatched
            or self.pool.physical
            or not 0 < len(self._decode_batch.members) <= self.config.max_num_batched_tokens
        ):
            return None
        return self._decode_batch.stretch()

    def fast_forward(self, turns: int) -> None:
        """Has the effect of that many turns, at most what `repeats` has just allowed, in constant time."""
        self._decode_batch.skip(turns)
        self._decode_batch.fresh_tokens = True
        self.step += turns
        for plan in self.in_flight:
            plan.step += turns
            self._decode_batch.retire(plan)

    def faults(self) -> list[str]:
        """What is wrong with the block accounts. Slow: it is for tests."""
        tables = (table for request in (*self.running, *self.held) for table in request.tables)
        return self.pool.faults(tables, self._decode_batch.unlisted_blocks())

    def _gather(self) -> None:
        if self._gathers:
            self._decode_batch.gather(self._unbatched, self.step)

    def _disband(self) -> None:
        self._unbatched[:0] = self._decode_batch.disband()

    def _serve_decode_batch(self, plan: SchedulerOutput) -> None:
        """Steps the cohort, or disbands it if a member might be preempted after it has been served."""
        decode_batch, pool = self._decode_batch, self.pool
        if self._unbatched:
            self._gather()
        if not decode_batch.members:
            return
        taken = 0
        if len(decode_batch.members) > self.budget:
            self._disband()
        elif self._preempts_from_the_back:
            # Members use up the free blocks in order, and those at the back make room for the rest.
            while decode_batch.blocks_needed() - taken > pool.free:
                taken += pool.free
                pool.take(pool.free)
                self._preempt(plan)
        else:
            wanted = sum(self._kv.missing(request, min(request.uncomputed, self.budget)) for request in self._unbatched)
            if decode_batch.blocks_needed() + wanted > pool.free:
                self._disband()
        if decode_batch.members:
            decode_batch.serve(plan, taken)
            self.budget -= plan.decode_batch_size

    def _serve_loose(self, plan: SchedulerOutput, requests: list[Request]) -> None:
        """Gives running requests their tokens in order, preempting for blocks."""
        for request in requests:
            if not self.budget:
                break
            if request.pending > self._lead or request not in self.running:
                continue
            remaining = request.uncomputed
            tokens, drafts = min(self._chunk(request, remaining), self.budget), 0
            if remaining == 1 and self.config.draft_tokens:
                drafts = draft_count(request, min(self.config.draft_tokens, self.budget - 1))
                tokens += drafts
            self._kv.trim(request, tokens)
            missing = self._kv.missing(request, tokens)
            while missing > self.pool.free and request in self.running:
                self._preempt(plan)
            if tokens and request in self.running:
                if missing:
                    self._kv.grow(request, tokens)
                plan.chunks.append(Chunk(request, request.computed, tokens, tokens >= remaining, drafts))
                self.budget -= tokens
        # Only now is it certain that these chunks run. A key given earlier could name an unfilled block.
        for chunk in plan.chunks:
            self._kv.register(chunk.request, min(chunk.start + chunk.tokens, chunk.request.length))

    def _preempt(self, plan: SchedulerOutput) -> None:
        if not self._preempts_from_the_back:
            self._disband()
        candidates = list(self.running)
        if self._receiving:
            candidates = [request for request in candidates if request not in self._receiving]
        victim = self._policies.preemption.victim(candidates)
        for index, chunk in enumerate(plan.chunks):
            if chunk.request is victim:
                self.budget += chunk.tokens
                del plan.chunks[index]
                break
        self._vacate(victim)
        if self.config.swap_blocks:
            self._offload.park(victim)
        self._kv.release(victim)
        victim.computed = 0
        victim.preemptions += 1
        self._preemptions += 1
        plan.preempted.append(victim)
        self._enqueue(victim)

    def _admit(self, plan: SchedulerOutput) -> None:
        """Admits from the head of the queue until somebody does not fit. Nobody overtakes."""
        config, kv = self.config, self._kv
        while self.num_waiting and self.budget and len(self.running) < config.max_num_seqs and not plan.preempted:
            request = self._queue.next(self)
            if request is None or request.pending:
                break
            reserved = min(self._queue.reserved_tokens(request), config.max_model_len)
            restored = self._offload.available(request) if request.parked or self._offload.tier else 0
            cached, needed_blocks, hit = kv.lookup(request, reserved, restored)
            if needed_blocks > self.pool.free:
                break
            forked = forked_tokens(request, cached, config.block_size, self.running) if request.fork_of else 0
            start = max(cached, restored, forked)
            remaining = request.length - start
            tokens = self._chunk(request, remaining)
            if not tokens or (tokens > self.budget and not config.enable_chunked_prefill):
                break
            tokens = min(tokens, self.budget)

            self._waiting.remove(request)
            self.num_waiting -= 1
            self._seat(request)
            if not request.preemptions:
                request.first_admitted_ns, request.cached_tokens = self.now_ns, start
            request.computed = start
            kv.admit(request, hit, tokens, reserved)
            if request.parked and request.parked.is_remote:
                request.parked = None
                self._receiving.add(request)
                self._new_pulls.append((request, cached))
                continue
            self._unbatched.append(request)
            if restored or request.parked:
                self._offload.restore(request, cached, plan)
            elif forked:
                copy_on_write(request, config.block_size, plan)
            kv.register(request, start + tokens)
            chunk = Chunk(request, start, tokens, tokens == remaining)
            plan.chunks.append(chunk)
            plan.admitted.append(chunk)
            self.budget -= tokens

    def _seat(self, request: Request) -> None:
        self.running[request] = None
        request.admission_order = self._admissions
        self._admissions += 1

    def _launch(self, plan: SchedulerOutput) -> None:
        """Puts a settled plan in flight."""
        self._decode_batch.fresh_tokens = False
        self._admission_blocked = not (plan.chunks or plan.preempted or self._new_pulls)
        plan.tokens = self.config.max_num_batched_tokens - self.budget
        if not plan.tokens:
            if self.has_work and not (self.in_flight or plan.preempted or self.held or self._receiving):
                raise idle_engine_error(self._policies.scheduler, self._policies.chunking, plan.step)
            return
        if plan.chunks:
            plan.launch_chunks(self.config.kv_groups.window)
        for chunk in plan.chunks:
            request = chunk.request
            if chunk.samples and request.length + request.pending >= request.final_length:
                self._unbatched.remove(request)
            if not self._queue.skips_steps:
                self._queue.progressed(request, chunk.tokens)
        if self._offload.copies:
            plan.copies, self._offload.copies = self._offload.copies, []
        if self._gate:
            self._gate.place_adapters(plan)
        plan.load = self.load
        self.in_flight.append(plan)
        self.step += 1
        if plan.decode_batch_size:
            self._decode_batch.retire(plan)

    def _chunk(self, request: Request, remaining: int) -> int:
        if remaining == 1 or not self.config.enable_chunked_prefill:
            return remaining
        tokens, cap = self._policies.chunking.chunk(request, remaining, self), self.config.long_prefill_token_threshold
        return cap if 0 < cap < tokens and len(self.running) + self.num_waiting > 1 else tokens

    def _enqueue(self, request: Request) -> None:
        self._waiting.add(request)
        self.num_waiting += 1
        self._admission_blocked = False

    def _vacate(self, request: Request) -> None:
        del self.running[request]
        self._receiving.discard(request)
        if request in self._decode_batch.members:
            self._decode_batch.leave(request)
        if request in self._unbatched:
            self._unbatched.remove(request)

    def _finish(self, request: Request, reason: FinishReason, now_ns: int) -> None:
        request.finish_reason, request.finish_ns = reason, now_ns
        self._admission_blocked = False
        if request not in self.running:
            self._waiting.remove(request)
            self.num_waiting -= 1
            self._offload.forget(request)
            return
        self._vacate(request)
        served = reason is not FinishReason.ABORT
        if served and self._offload.tier:
            self._offload.tier.keep(request)
        if served and request.keeps_blocks:
            self.held.add(request)
        else:
            self._kv.release(request)
