"""Sends a workload to one engine, or through a router to several, on the wall clock."""

import heapq
import time
from collections import deque
from collections.abc import Callable, Sequence

from testbed.config.units import NS_PER_S
from testbed.policy.dispatch import Dispatcher, seed_for
from testbed.policy.keys import TokenKeys
from testbed.policy.request import Request
from testbed.policy.routers.base import ReplicaView
from testbed.real.constraints import Constraint
from testbed.real.engine import Engine
from testbed.real.generation import FIXED_LENGTH, Generation
from testbed.results.records import ReplicaLog
from testbed.serving.answers import adapter_salt
from testbed.serving.params import SamplingParams
from testbed.workload.client import Client
from testbed.workload.prompts import prompt_token_ids
from testbed.workload.workload import Column


class LoadRun:
    """The loop is open: a request's latency counts from its own time, even if a step is running then.

    Each turn starts when the step before it ended, or at the arrival that woke the engine. Steps therefore
    cover all the busy time, scheduling included, and the simulator can replay them exactly. Engines that have
    work take turns on their device.
    """

    def __init__(
        self,
        engines: Sequence[Engine],
        client: Client,
        seed: int,
        router_delay_ns: int = 0,
        params: SamplingParams = FIXED_LENGTH,
        text: Column | None = None,
        constrain: Callable[[Generation], Constraint] | None = None,
    ) -> None:
        self._engines = engines
        self._client = client
        self._seed = seed
        self._params, self._text, self._constrain = params, text, constrain
        first, limits = engines[0], client.workload.tightest_limits()
        for replica, engine in enumerate(engines):
            engine.reset(seed_for(seed, replica), limits)
        router = first.choices["router"].build(first.context(seed_for(seed, -1), limits))
        self._dispatcher = Dispatcher(router, router_delay_ns)
        self._views = [ReplicaView(n, first.config, first.hardware["device"]) for n in range(len(engines))]
        self._reported = [(0, 0)] * len(engines)
        self._logs = [ReplicaLog(replica) for replica in range(len(engines))]
        self._aborts: list[tuple[int, int, int, Request]] = []
        self._done = 0
        self.last_ns = 0
        # The tokens of each turn that a later one follows, by the index of that later one.
        self._histories: dict[int, list[int]] = {}

    def run(self, progress: Callable[[int], None] | None = None) -> list[ReplicaLog]:
        origin_ns = time.perf_counter_ns()

        def clock_ns() -> int:
            return time.perf_counter_ns() - origin_ns

        now_ns, turns = 0, deque(range(len(self._engines)))
        while True:
            self._deliver(now_ns)
            if progress:
                progress(self._done)
            if (replica := next((n for n in turns if self._engines[n].scheduler.has_work), None)) is not None:
                turns.rotate(-1 - turns.index(replica))
                now_ns = self._step(replica, now_ns, clock_ns)
            elif (send_ns := self._client.next_send_ns()) is not None:
                time.sleep(max(0, send_ns - clock_ns()) / NS_PER_S)
                now_ns = send_ns
            else:
                return self._logs

    def _step(self, replica: int, now_ns: int, clock_ns: Callable[[], int]) -> int:
        plan, end_ns, finished = self._engines[replica].step(now_ns, clock_ns)
        self._logs[replica].steps.add(plan, now_ns, end_ns - now_ns)
        for request in finished:
            self._finished(replica, request)
        self._report(replica, end_ns)
        return end_ns

    def _deliver(self, now_ns: int) -> None:
        """Hands the engines every request and cancellation up to now."""
        while True:
            if (send_ns := self._client.next_send_ns()) is not None and send_ns <= now_ns:
                self._send(self._client.send(send_ns), send_ns, now_ns)
            elif self._aborts and self._aborts[0][0] <= now_ns:
                *_, replica, request = heapq.heappop(self._aborts)
                if not request.finish_reason:
                    self._engines[replica].abort(request, now_ns)
                    self._finished(replica, request)
                    self._report(replica, now_ns)
            else:
                return

    def _send(self, index: int, sent_ns: int, now_ns: int) -> None:
        workload, first = self._client.workload, self._engines[0]
        token_ids: list[int] = []
        request = workload.request(index, TokenKeys(token_ids, adapter_salt(workload.adapter_of(index))), Request)
        history = self._histories.pop(index, [])
        if workload.follows(index + 1):
            self._histories[index + 1] = token_ids
        replica = 0
        if request.prompt_tokens < first.config.max_model_len:
            token_ids += prompt_token_ids(workload, index, first.model.config.vocab_size, self._seed, self._text)
            # A turn repeats the answers that the model really gave, as far as the workload says that it does.
            shared = min(len(history), len(token_ids), workload.repeated_tokens(index))
            token_ids[:shared] = history[:shared]
            replica = self._dispatcher.route(request, self._views, now_ns).id
        generation = Generation(request, token_ids, self._params)
        generation.constraint = self._constrain(generation) if self._constrain else None
        if not self._engines[replica].add(generation, sent_ns):
            self._finished(replica, request)
            return
        self._report(replica, now_ns)
        if (delay_ns := workload.abort_delay_ns(index)) >= 0:
            heapq.heappush(self._aborts, (sent_ns + delay_ns, index, replica, request))

    def _report(self, replica: int, now_ns: int) -> None:
        scheduler = self._engines[replica].scheduler
        if (counts := (len(scheduler.running), scheduler.num_waiting)) != self._reported[replica]:
            self._reported[replica] = counts
            self._dispatcher.report(self._views[replica], *counts, scheduler.kv_usage, now_ns)

    def _finished(self, replica: int, request: Request) -> None:
        self._logs[replica].finished(request)
        self._client.finished(request, request.finish_ns)
        self.last_ns = max(self.last_ns, request.finish_ns)
        self._done += 1
