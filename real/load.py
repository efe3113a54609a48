"""Sends a workload to the engine on the wall clock."""

import heapq
import time
from collections.abc import Callable

from testbed.config.units import NS_PER_S
from testbed.policy.keys import TokenKeys
from testbed.policy.request import Request
from testbed.real.engine import Engine
from testbed.real.generation import FIXED_LENGTH, Generation
from testbed.results.records import ReplicaLog
from testbed.serving.params import SamplingParams
from testbed.workload.client import Client
from testbed.workload.prompts import prompt_token_ids
from testbed.workload.workload import Workload


class LoadRun:
    """The loop is open: a request's latency counts from its own time, even if a step is running then.

    Each turn starts when the step before it ended, or at the arrival that woke the engine. Steps therefore
    cover all the busy time, scheduling included, and the simulator can replay them exactly.
    """

    def __init__(self, engine: Engine, client: Client, seed: int, params: SamplingParams = FIXED_LENGTH) -> None:
        self._engine = engine
        self._client = client
        self._seed = seed
        self._params = params
        self._log = ReplicaLog()
        self._aborts: list[tuple[int, int, Request]] = []
        self._done = 0
        self.last_ns = 0
        # The tokens of each turn that a later one follows, by the index of that later one.
        self._histories: dict[int, list[int]] = {}

    def run(self, progress: Callable[[int], None] | None = None) -> ReplicaLog:
        engine = self._engine
        engine.reset(self._seed, self._client.workload.tightest_limits())
        origin_ns = time.perf_counter_ns()

        def clock_ns() -> int:
            return time.perf_counter_ns() - origin_ns

        now_ns = 0
        while True:
            self._deliver(now_ns)
            if progress:
                progress(self._done)
            if engine.scheduler.has_work:
                plan, end_ns, finished = engine.step(now_ns, clock_ns)
                self._log.steps.add(plan, now_ns, end_ns - now_ns)
                now_ns = end_ns
                for request in finished:
                    self._finished(request)
            elif (send_ns := self._client.next_send_ns()) is not None:
                time.sleep(max(0, send_ns - clock_ns()) / NS_PER_S)
                now_ns = send_ns
            else:
                return self._log

    def _deliver(self, now_ns: int) -> None:
        """Hands the engine every request and cancellation up to now."""
        while True:
            if (send_ns := self._client.next_send_ns()) is not None and send_ns <= now_ns:
                self._send(self._client.send(send_ns), send_ns)
            elif self._aborts and self._aborts[0][0] <= now_ns:
                request = heapq.heappop(self._aborts)[-1]
                if not request.finish_reason:
                    self._engine.abort(request, now_ns)
                    self._finished(request)
            else:
                return

    def _send(self, index: int, sent_ns: int) -> None:
        workload = self._client.workload
        token_ids: list[int] = []
        request = workload.request(index, TokenKeys(token_ids), Request)
        history = self._histories.pop(index, [])
        if workload.follows(index + 1):
            self._histories[index + 1] = token_ids
        if request.prompt_tokens < self._engine.config.max_model_len:
            token_ids += prompt_token_ids(workload, index, self._engine.model.config.vocab_size, self._seed)
            # A turn repeats the answers that the model really gave, as far as the workload says that it does.
            shared = min(len(history), len(token_ids), _shared_tokens(workload, index))
            token_ids[:shared] = history[:shared]
        if not self._engine.add(Generation(request, token_ids, self._params), sent_ns):
            self._finished(request)
            return
        if (delay_ns := workload.abort_delay_ns(index)) >= 0:
            heapq.heappush(self._aborts, (sent_ns + delay_ns, index, request))

    def _finished(self, request: Request) -> None:
        self._log.finished(request)
        self._client.finished(request, request.finish_ns)
        self.last_ns = max(self.last_ns, request.finish_ns)
        self._done += 1


def _shared_tokens(workload: Workload, index: int) -> int:
    """How far a turn is said to agree with the one before it."""
    earlier = {identity: end for end, identity in workload.prefix(index - 1)} if workload.follows(index) else {}
    return max((min(end, earlier.get(identity, 0)) for end, identity in workload.prefix(index)), default=0)
